#include "bitmap/cuda_kernels.h"
#include "bitmap/handlers.h"
#include "common/xla_cuda.h"

namespace jaxsparse::bitmap {
namespace {

using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

ffi::Error multiply(cudaStream_t stream, const MatmulCall& call, std::optional<In> scratch) {
  Matmul p;
  JAXSPARSE_CHECK(read_matmul(call, &p));
  if (scratch) JAXSPARSE_CHECK(read_ragged_scratch(*scratch, &p.ragged));
  if (size_of(p.dtype) != 2 && (p.values_dtype != DType::kF32 || p.transposed)) {
    return invalid("on a GPU, x must have 16 bits, or be float32 in a product x @ w with float32 values",
                   {{"x", call.x}, {"values", call.values}});
  }
  Device device;
  JAXSPARSE_CHECK(to_error(current_device(&device)));
  return to_error(matmul(p, choose_plan(p, device, call.options.portable), stream));
}

ffi::Error run_matmul(cudaStream_t stream, In x, In values, In bits, In offsets, ffi::RemainingArgs rest,
                      Options options, bool transposed, bool layered, Out y) {
  MatmulCall call = {x, values, bits, offsets, rest, options, *y, transposed};
  JAXSPARSE_CHECK(call.read_layer(layered));
  return multiply(stream, call, std::nullopt);
}

ffi::Error run_ragged(cudaStream_t stream, In x, In values, In bits, In offsets, In sizes,
                      ffi::RemainingArgs rest, Options options, RaggedOptions ragged, Out y, Out scratch) {
  MatmulCall call = {x, values, bits, offsets, rest, options, *y};
  JAXSPARSE_CHECK(call.extras.read_ragged(sizes, rest, ragged));
  return multiply(stream, call, *scratch);
}

ffi::Error run_convert(cudaStream_t stream, const Convert& p) { return to_error(convert(p, stream)); }

XLA_FFI_DEFINE_HANDLER(kMatmul, run_matmul, matmul_binding<Stream>(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kRagged, run_ragged, (ragged_binding<Stream, 3>()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kExpand, (handle_convert<true, cudaStream_t, run_convert>),
                       (operands<Stream, 3>().Ret<ffi::AnyBuffer>()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kGather, (handle_convert<false, cudaStream_t, run_convert>),
                       (operands<Stream, 3>().Ret<ffi::AnyBuffer>()), {kRecordable});

}  // namespace

Handlers cuda_handlers() {
  return {{"jaxsparse_bitmap_matmul", kMatmul},
          {"jaxsparse_bitmap_ragged", kRagged},
          {"jaxsparse_bitmap_expand", kExpand},
          {"jaxsparse_bitmap_gather", kGather}};
}

}  // namespace jaxsparse::bitmap
