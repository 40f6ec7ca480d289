#include "block/cpu_kernels.h"
#include "block/handlers.h"
#include "common/isa.h"
#include "common/nan_fill.h"
#include "common/xla_workers.h"

namespace jaxsparse::block {
namespace {

// Makes NaN of the `count` results of each matrix whose pattern is broken.
void fill_broken_matrices(const Walk& walk, int matrices, void* result, DType dtype, int64_t count) {
  if (dtype == DType::kI32) return;
  for (int matrix = 0; matrix < matrices; ++matrix) {
    const int64_t pattern = matrix / walk.sharers;
    if (is_broken_list(walk.indptr + pattern * (walk.lines + 1), walk.indices + pattern * walk.blocks,
                       walk.lines, walk.blocks, walk.crossing_lines))
      fill_nan(result, size_of(dtype), matrix * count, count);
  }
}

struct Cpu {
  static ffi::Error run(ffi::ThreadPool pool, const Matmul& p, bool portable, ffi::AnyBuffer scratch) {
    JAXSPARSE_CHECK(check_scratch(scratch, cpu_copy_bytes(p.matrices, p.m, p.k, size_of(p.dtype), false)));
    XlaWorkers workers(pool);
    best_kernels<CpuMatmul>(portable).run(p, scratch.untyped_data(), workers);
    fill_broken_matrices(p.walk, p.matrices, p.out.y, p.out.dtype, int64_t{p.m} * p.n);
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
    fill_broken_matrices(p.walk, p.matrices, p.values, p.values_dtype,
                         int64_t{p.walk.blocks} * p.height * p.width);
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
