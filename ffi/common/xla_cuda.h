// What every CUDA handler needs.
#pragma once

#include <cuda_runtime.h>

#include "common/xla.h"

namespace jaxsparse {

using Stream = ffi::PlatformStream<cudaStream_t>;

// No handler allocates, synchronises or reads device memory, so XLA may record them into CUDA graphs.
constexpr ffi::Traits kRecordable = ffi::Traits::kCmdBufferCompatible;

inline ffi::Error to_error(cudaError_t error) {
  if (error == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("jaxsparse: a kernel could not start: ") +
                              cudaGetErrorString(error));
}

}  // namespace jaxsparse
