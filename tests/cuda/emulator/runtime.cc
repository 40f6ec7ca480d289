// What the checks need of CUDA's runtime and of ffi/common/device.cu, for an H100.
#include <cstdlib>

#include "common/device.h"
#include "common/ptx_sm90.cuh"

cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (posix_memalign(data, 256, bytes)) return cudaErrorMemoryAllocation;
  return cudaMemset(*data, 0xFF, bytes);
}

cudaError_t cudaFree(void* data) { return std::free(data), cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaMemset(void* data, int byte, size_t bytes) {
  return std::memset(data, byte, bytes), cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}
const char* cudaGetErrorString(cudaError_t) { return "a launch or a tensor map was refused"; }

namespace jaxsparse {

cudaError_t current_device(Device* device) {
  *device = {true, 132, 3.35e6, {0, 132, 66, 39, 30, 22, 17, 15, 15}};
  for (int each = 1; each <= kMostClustered; ++each) {
    for (int size = 1; size <= kMaxCluster; ++size)
      device->shared_clusters[each][size] = each * device->clusters[size];
  }
  return cudaSuccess;
}

cudaError_t make_map(CUtensorMap* map, const Stack& stack, int box_rows, int box_bytes, bool) {
  if (!is_aligned(stack.data, 16) || stack.stored_columns * stack.element_size % 16 || box_rows > 256 ||
      std::min({stack.matrices, stack.rows, stack.columns, box_rows}) < 1 ||
      (box_bytes != 32 && box_bytes != 64 && box_bytes != 128)) {
    return cudaErrorInvalidValue;
  }
  const emulator::Map contents = {stack, box_rows, box_bytes};
  std::memcpy(map, &contents, sizeof contents);
  return cudaSuccess;
}

}  // namespace jaxsparse
