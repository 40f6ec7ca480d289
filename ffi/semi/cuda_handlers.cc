#include "common/xla_cuda.h"
#include "semi/cuda_kernels.h"
#include "semi/handlers.h"

namespace jaxsparse::semi {
namespace {

ffi::Error run_matmul(cudaStream_t stream, ffi::AnyBuffer x, ffi::AnyBuffer values, ffi::AnyBuffer meta,
                      ffi::RemainingArgs extras, Options options, ffi::Result<ffi::AnyBuffer> y) {
  Matmul p;
  JAXSPARSE_CHECK(read_matmul(x, values, meta, extras, *y, options, &p));
  Device device;
  JAXSPARSE_CHECK(to_error(current_device(&device)));
  const Plan plan = choose_plan(p, device, options.portable);
  const bool bytes = size_of(p.values_dtype) == 1;
  if (bytes ? p.dtype == DType::kF32 || (p.dtype == DType::kF8 && plan.kernel == Kernel::kTiled8Bit)
            : options.scales > 0) {
    return invalid(
        "on a GPU, only 8-bit values take scales, they do not meet float32, and they meet fp8 only in "
        "aligned rows on Hopper",
        {{"x", x}, {"values", values}});
  }
  return to_error(matmul(p, plan, device, stream));
}

ffi::Error run_convert(cudaStream_t stream, const Convert& p) { return to_error(convert(p, stream)); }

ffi::Error run_transposable(cudaStream_t stream, const Transposable& p) {
  return to_error(transposable(p, stream));
}

using Cuda = Conversions<cudaStream_t, run_convert, run_transposable>;

XLA_FFI_DEFINE_HANDLER(kMatmul, run_matmul, matmul_binding<Stream>(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kPack, Cuda::pack, (conversion_binding<Stream, 1, 2>()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kGather, Cuda::gather, (conversion_binding<Stream, 2, 1>()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kExpand, Cuda::expand, (conversion_binding<Stream, 2, 1>()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kSparsify, Cuda::sparsify, (conversion_binding<Stream, 1, 4>()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kTranspose, Cuda::transpose, (conversion_binding<Stream, 3, 1>()), {kRecordable});

}  // namespace

Handlers cuda_handlers() {
  return {{"jaxsparse_semi_matmul", kMatmul},     {"jaxsparse_semi_pack", kPack},
          {"jaxsparse_semi_gather", kGather},     {"jaxsparse_semi_expand", kExpand},
          {"jaxsparse_semi_sparsify", kSparsify}, {"jaxsparse_semi_transpose", kTranspose}};
}

}  // namespace jaxsparse::semi
