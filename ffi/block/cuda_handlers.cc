#include "block/cuda_kernels.h"
#include "block/handlers.h"
#include "common/xla_cuda.h"

namespace jaxsparse::block {
namespace {

struct Cuda {
  static ffi::Error run(cudaStream_t stream, const Matmul& p, bool portable, ffi::AnyBuffer scratch) {
    JAXSPARSE_CHECK(check_scratch(scratch, cuda_scratch_bytes(p)));
    Device device;
    JAXSPARSE_CHECK(to_error(current_device(&device)));
    return to_error(matmul(p, choose_plan(p, device, portable), device, scratch.untyped_data(), stream));
  }

  static ffi::Error run(cudaStream_t stream, const Sampled& p, bool portable, ffi::AnyBuffer) {
    Device device;
    JAXSPARSE_CHECK(to_error(current_device(&device)));
    return to_error(sampled(p, choose_plan(p, device, portable), stream));
  }
};

using Calls = Products<Stream, Cuda>;

XLA_FFI_DEFINE_HANDLER(kMatmul, Calls::matmul<cudaStream_t>, Calls::matmul_binding(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kSampled, Calls::sampled<cudaStream_t>, Calls::sampled_binding(), {kRecordable});

}  // namespace

Handlers cuda_handlers() {
  return {{"jaxsparse_block_matmul", kMatmul}, {"jaxsparse_block_sampled", kSampled}};
}

}  // namespace jaxsparse::block
