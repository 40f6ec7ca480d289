#include "common/xla_cuda.h"
#include "quant/handlers.h"
#include "quant/quantize.h"

namespace jaxsparse::quant {
namespace {

ffi::Error run_quantize(cudaStream_t stream, ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> codes,
                        ffi::Result<ffi::AnyBuffer> scales) {
  const auto refuse = [&](const char* rule) {
    return invalid(rule, {{"x", x}, {"codes", *codes}, {"scales", *scales}});
  };
  const auto dtype = dtype_of(x), codes_dtype = dtype_of(*codes);
  if ((dtype != DType::kBF16 && dtype != DType::kF16 && dtype != DType::kF32) || !codes_dtype ||
      size_of(*codes_dtype) != 1 || dtype_of(*scales) != DType::kF32)
    return refuse("rows of bfloat16, float16 or float32 give 8-bit codes and float32 scales");
  const int64_t k = last_dimension(x), rows = scales->element_count();
  if (k < 1 || rows < 1 || k > kMaxDimension || rows > kMaxDimension ||
      int64_t(x.element_count()) != rows * k || codes->element_count() != x.element_count())
    return refuse("expected a code for each element and a scale for each row, with sizes from 1 to 2^31");
  if (k % kVector || !is_aligned(x.untyped_data(), 16) || !is_aligned(codes->untyped_data(), kVector))
    return refuse("rows must be aligned vectors of 8 elements");
  return to_error(quantize({int(rows), int(k), *dtype, *codes_dtype, x.untyped_data(), codes->untyped_data(),
                            static_cast<float*>(scales->untyped_data())},
                           stream));
}

XLA_FFI_DEFINE_HANDLER(
    kQuantize, run_quantize,
    ffi::Ffi::Bind().Ctx<Stream>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>(),
    {kRecordable});

}  // namespace

Handlers cuda_handlers() { return {{"jaxsparse_rows_quantize", kQuantize}}; }

}  // namespace jaxsparse::quant
