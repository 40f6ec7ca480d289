#include "bitmap/cpu_kernels.h"
#include "bitmap/handlers.h"
#include "common/isa.h"
#include "common/xla_workers.h"

namespace jaxsparse::bitmap {
namespace {

ffi::Error run_matmul(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer values, ffi::AnyBuffer bits,
                      ffi::AnyBuffer offsets, ffi::RemainingArgs rest, Options options, bool transposed,
                      bool layered, ffi::Result<ffi::AnyBuffer> y, ffi::Result<ffi::AnyBuffer> scratch) {
  Matmul p;
  JAXSPARSE_CHECK(read_matmul({x, values, bits, offsets, rest, options, transposed, layered, *y}, &p));
  JAXSPARSE_CHECK(check_scratch(*scratch, cpu_scratch_bytes(p.matrices, p.m, p.inputs(), size_of(p.dtype))));
  XlaWorkers workers(pool);
  best_kernels<CpuMatmul>(options.portable).run(p, scratch->untyped_data(), workers);
  return ffi::Error::Success();
}

ffi::Error run_convert(ffi::ThreadPool pool, const Convert& p) {
  XlaWorkers workers(pool);
  convert_on_cpu(p, workers);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kMatmul, run_matmul, matmul_binding<ffi::ThreadPool>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER(kExpand, (handle_convert<true, ffi::ThreadPool, run_convert>),
                       (operands<ffi::ThreadPool, 3>().Ret<ffi::AnyBuffer>()));
XLA_FFI_DEFINE_HANDLER(kGather, (handle_convert<false, ffi::ThreadPool, run_convert>),
                       (operands<ffi::ThreadPool, 3>().Ret<ffi::AnyBuffer>()));

}  // namespace

Handlers cpu_handlers() {
  return {{"jaxsparse_bitmap_matmul", kMatmul},
          {"jaxsparse_bitmap_expand", kExpand},
          {"jaxsparse_bitmap_gather", kGather}};
}

}  // namespace jaxsparse::bitmap
