#include "bitmap/cpu_kernels.h"
#include "bitmap/handlers.h"
#include "common/isa.h"
#include "common/ragged_cpu.h"
#include "common/xla_workers.h"

namespace jaxsparse::bitmap {
namespace {

using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

ffi::Error multiply(ffi::ThreadPool pool, const MatmulCall& call, In scratch) {
  Matmul p;
  JAXSPARSE_CHECK(read_matmul(call, &p));
  JAXSPARSE_CHECK(check_scratch(scratch, cpu_scratch_bytes(p.planes(), p.m, p.inputs(), size_of(p.dtype))));
  XlaWorkers workers(pool);
  const auto run = [&](const Matmul& job) {
    best_kernels<CpuMatmul>(call.options.portable).run(job, scratch.untyped_data(), workers);
  };
  p.ragged.sizes ? for_each_group(p, run) : run(p);
  return ffi::Error::Success();
}

ffi::Error run_matmul(ffi::ThreadPool pool, In x, In values, In bits, In offsets, ffi::RemainingArgs rest,
                      Options options, bool transposed, bool layered, Out y, Out scratch) {
  MatmulCall call = {x, values, bits, offsets, rest, options, *y, transposed};
  JAXSPARSE_CHECK(call.read_layer(layered));
  return multiply(pool, call, *scratch);
}

ffi::Error run_ragged(ffi::ThreadPool pool, In x, In values, In bits, In offsets, In sizes,
                      ffi::RemainingArgs rest, Options options, RaggedOptions ragged, Out y, Out scratch) {
  MatmulCall call = {x, values, bits, offsets, rest, options, *y};
  JAXSPARSE_CHECK(call.extras.read_ragged(sizes, rest, ragged));
  return multiply(pool, call, *scratch);
}

ffi::Error run_convert(ffi::ThreadPool pool, const Convert& p) {
  XlaWorkers workers(pool);
  convert_on_cpu(p, workers);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kMatmul, run_matmul, matmul_binding<ffi::ThreadPool>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER(kRagged, run_ragged, (ragged_binding<ffi::ThreadPool, 3>()));
XLA_FFI_DEFINE_HANDLER(kExpand, (handle_convert<true, ffi::ThreadPool, run_convert>),
                       (operands<ffi::ThreadPool, 3>().Ret<ffi::AnyBuffer>()));
XLA_FFI_DEFINE_HANDLER(kGather, (handle_convert<false, ffi::ThreadPool, run_convert>),
                       (operands<ffi::ThreadPool, 3>().Ret<ffi::AnyBuffer>()));

}  // namespace

Handlers cpu_handlers() {
  return {{"jaxsparse_bitmap_matmul", kMatmul},
          {"jaxsparse_bitmap_ragged", kRagged},
          {"jaxsparse_bitmap_expand", kExpand},
          {"jaxsparse_bitmap_gather", kGather}};
}

}  // namespace jaxsparse::bitmap
