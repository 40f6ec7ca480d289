#include "semi/cuda_kernels.h"
#include "semi/handlers.h"

namespace jaxsparse::semi {
namespace {

ffi::Error to_error(cudaError_t error) {
  if (error == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("jaxsparse: a 2:4 kernel could not start: ") +
                              cudaGetErrorString(error));
}

ffi::Error run_matmul(cudaStream_t stream, ffi::AnyBuffer x, ffi::AnyBuffer values, ffi::AnyBuffer meta,
                      ffi::RemainingArgs bias, int32_t activation, bool portable,
                      ffi::Result<ffi::AnyBuffer> y) {
  Matmul p;
  if (ffi::Error error = read_matmul(x, values, meta, bias, *y, activation, &p); error.failure())
    return error;
  Device device;
  if (const cudaError_t error = current_device(&device)) return to_error(error);
  return to_error(matmul(p, choose_plan(p, device, portable), device, stream));
}

ffi::Error run_convert(cudaStream_t stream, const Convert& p) { return to_error(convert(p, stream)); }

using Stream = ffi::PlatformStream<cudaStream_t>;
using Cuda = Conversions<cudaStream_t, run_convert>;

// No handler allocates, synchronises or reads device memory, so XLA may record them into CUDA graphs.
constexpr ffi::Traits kRecordable = ffi::Traits::kCmdBufferCompatible;

XLA_FFI_DEFINE_HANDLER(kMatmul, run_matmul, matmul_binding<Stream>(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kPack, Cuda::pack, pack_binding<Stream>(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kGather, Cuda::gather, move_binding<Stream>(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kExpand, Cuda::expand, move_binding<Stream>(), {kRecordable});

}  // namespace

Handlers cuda_handlers() {
  return {{"jaxsparse_semi_matmul", kMatmul},
          {"jaxsparse_semi_pack", kPack},
          {"jaxsparse_semi_gather", kGather},
          {"jaxsparse_semi_expand", kExpand}};
}

}  // namespace jaxsparse::semi
