#include "block/cpu_kernels.h"
#include "block/handlers.h"
#include "common/isa.h"
#include "common/xla_workers.h"

namespace jaxsparse::block {
namespace {

struct Cpu {
  static ffi::Error run(ffi::ThreadPool pool, const Matmul& p, bool portable, ffi::AnyBuffer scratch) {
    JAXSPARSE_CHECK(check_scratch(scratch, cpu_copy_bytes(p.matrices, p.m, p.k, size_of(p.dtype), false)));
    XlaWorkers workers(pool);
    best_kernels<CpuMatmul>(portable).run(p, scratch.untyped_data(), workers);
    return ffi::Error::Success();
  }

  static ffi::Error run(ffi::ThreadPool pool, const Sampled& p, bool portable, ffi::AnyBuffer scratch) {
    const auto bytes = [&](int features) {
      return cpu_copy_bytes(p.matrices, p.m, features, size_of(p.dtype), true);
    };
    JAXSPARSE_CHECK(check_scratch(scratch, bytes(p.k) + bytes(p.n)));
    XlaWorkers workers(pool);
    char* first = static_cast<char*>(scratch.untyped_data());
    best_kernels<CpuSampled>(portable).run(p, first, first + bytes(p.k), workers);
    return ffi::Error::Success();
  }
};

using Calls = Products<ffi::ThreadPool, Cpu>;

XLA_FFI_DEFINE_HANDLER(kMatmul, Calls::matmul<ffi::ThreadPool>, Calls::matmul_binding());
XLA_FFI_DEFINE_HANDLER(kSampled, Calls::sampled<ffi::ThreadPool>, Calls::sampled_binding());

}  // namespace

Handlers cpu_handlers() {
  return {{"jaxsparse_block_matmul", kMatmul}, {"jaxsparse_block_sampled", kSampled}};
}

}  // namespace jaxsparse::block
