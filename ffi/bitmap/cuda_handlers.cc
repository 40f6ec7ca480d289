#include "bitmap/cuda_kernels.h"
#include "bitmap/handlers.h"
#include "common/xla_cuda.h"

namespace jaxsparse::bitmap {
namespace {

ffi::Error run_matmul(cudaStream_t stream, ffi::AnyBuffer x, ffi::AnyBuffer values, ffi::AnyBuffer bits,
                      ffi::AnyBuffer offsets, ffi::RemainingArgs rest, Options options, bool transposed,
                      bool layered, ffi::Result<ffi::AnyBuffer> y) {
  Matmul p;
  JAXSPARSE_CHECK(read_matmul({x, values, bits, offsets, rest, options, transposed, layered, *y}, &p));
  if (size_of(p.dtype) != 2 && (p.values_dtype != DType::kF32 || transposed)) {
    return invalid("on a GPU, x must have 16 bits, or be float32 in a product x @ w with float32 values",
                   {{"x", x}, {"values", values}});
  }
  Device device;
  JAXSPARSE_CHECK(to_error(current_device(&device)));
  return to_error(matmul(p, choose_plan(p, device, options.portable), stream));
}

ffi::Error run_convert(cudaStream_t stream, const Convert& p) { return to_error(convert(p, stream)); }

XLA_FFI_DEFINE_HANDLER(kMatmul, run_matmul, matmul_binding<Stream>(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kExpand, (handle_convert<true, cudaStream_t, run_convert>),
                       (operands<Stream, 3>().Ret<ffi::AnyBuffer>()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kGather, (handle_convert<false, cudaStream_t, run_convert>),
                       (operands<Stream, 3>().Ret<ffi::AnyBuffer>()), {kRecordable});

}  // namespace

Handlers cuda_handlers() {
  return {{"jaxsparse_bitmap_matmul", kMatmul},
          {"jaxsparse_bitmap_expand", kExpand},
          {"jaxsparse_bitmap_gather", kGather}};
}

}  // namespace jaxsparse::bitmap
