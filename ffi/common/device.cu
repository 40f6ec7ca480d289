#include <cudaTypedefs.h>

#include <algorithm>
#include <climits>
#include <map>
#include <set>
#include <thread>

#include "common/device.h"

namespace jaxsparse {
namespace {

// Never launched: queries need some kernel to ask about.
__global__ void placeholder() {}

cudaLaunchAttribute cluster_of(int blocks) {
  cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {unsigned(blocks), 1, 1};
  return attribute;
}

cudaError_t describe(int ordinal, Device* device) {
  int major, minor;
  JAXSPARSE_TRY(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal));
  JAXSPARSE_TRY(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, ordinal));
  *device = {major == 9 && minor == 0};
  device->ordinal = ordinal;
  JAXSPARSE_TRY(cudaDeviceGetAttribute(&device->multiprocessors, cudaDevAttrMultiProcessorCount, ordinal));
  if (!device->hopper) return cudaSuccess;
  int kilohertz, bus_bits;
  JAXSPARSE_TRY(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, ordinal));
  JAXSPARSE_TRY(cudaDeviceGetAttribute(&bus_bits, cudaDevAttrGlobalMemoryBusWidth, ordinal));
  device->bytes_per_microsecond = std::max(1.0, 2e-3 * kilohertz * bus_bits / 8);  // two transfers a cycle
  JAXSPARSE_TRY(
      cudaFuncSetAttribute(placeholder, cudaFuncAttributeMaxDynamicSharedMemorySize, kHopperShared));
  for (int size = 1; size <= kMaxCluster; ++size) {
    cudaLaunchAttribute cluster = cluster_of(size);
    for (int each = 1; each <= kMostClustered; ++each) {
      const size_t shared = (kHopperShared / 1024 + 1) / each * 1024 - 1024;  // the driver adds 1024 to each
      const cudaLaunchConfig_t config = {dim3(size), dim3(128), shared, nullptr, &cluster, 1};
      JAXSPARSE_TRY(
          cudaOccupancyMaxActiveClusters(&device->shared_clusters[each][size], placeholder, &config));
    }
    device->clusters[size] = device->shared_clusters[1][size];
  }
  return cudaSuccess;
}

// Lets a kernel have so much shared memory on the current device. Only a thread's first call asks the driver.
cudaError_t allow_shared(const void* kernel, int bytes) {
  thread_local std::set<std::pair<int, const void*>> allowed;
  int ordinal;
  JAXSPARSE_TRY(cudaGetDevice(&ordinal));
  if (allowed.count({ordinal, kernel})) return cudaSuccess;
  JAXSPARSE_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  allowed.insert({ordinal, kernel});
  return cudaSuccess;
}

// A GPU for which the module has no machine code needs a driver that can compile its PTX.
cudaError_t try_loading(int ordinal) {
  cudaError_t error;
  std::thread([&] {  // so that the caller keeps its current device
    cudaFuncAttributes attributes;
    if (!(error = cudaSetDevice(ordinal))) error = cudaFuncGetAttributes(&attributes, placeholder);
  })
      .join();
  return error;
}

}  // namespace

std::string device_problem(int ordinal) {
  int driver = 0, major = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no CUDA driver was found";
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return "its kernels need a driver for CUDA " + std::to_string(CUDART_VERSION / 1000) +
           ", and this one is for CUDA " + std::to_string(driver / 1000);
  }
  if (const cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal)) {
    return cudaGetErrorString(error);
  }
  if (major < 8)
    return "its kernels need compute capability 8 (Ampere) or later, and this GPU has " +
           std::to_string(major);
  const cudaError_t error = try_loading(ordinal);
  return error ? std::string("its kernels do not load: ") + cudaGetErrorString(error) : "";
}

cudaError_t current_device(Device* device) {
  thread_local std::map<int, Device> known;
  int ordinal;
  JAXSPARSE_TRY(cudaGetDevice(&ordinal));
  if (!known.count(ordinal)) {
    JAXSPARSE_TRY(describe(ordinal, device));
    known[ordinal] = *device;
  }
  *device = known[ordinal];
  return cudaSuccess;
}

cudaError_t launch(const void* kernel, const Launch& config, const void* argument) {
  if (config.blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  if (config.shared > 48 * 1024) JAXSPARSE_TRY(allow_shared(kernel, config.shared_limit));
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t full = {dim3(config.blocks), dim3(config.threads), size_t(config.shared),
                             config.stream,       attributes,           0};
  if (config.cluster > 1) attributes[full.numAttrs++] = cluster_of(config.cluster);
  if (config.early) {
    attributes[full.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[full.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  void* arguments[] = {const_cast<void*>(argument)};
  return cudaLaunchKernelExC(&full, kernel, arguments);
}

cudaError_t make_map(CUtensorMap* map, const Stack& stack, int box_rows, int box_bytes, bool whole_lines) {
  // Found through the runtime, so that the module loads on machines with no driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return cudaErrorSymbolNotFound;
  const cuuint64_t shape[] = {cuuint64_t(stack.columns), cuuint64_t(stack.rows), cuuint64_t(stack.matrices)};
  const cuuint64_t pitch = cuuint64_t(stack.stored_columns) * stack.element_size,
                   strides[] = {pitch, pitch * stack.stored_rows};
  const cuuint32_t box[] = {cuuint32_t(box_bytes / stack.element_size),
                            cuuint32_t(stack.across ? 1 : box_rows), cuuint32_t(stack.across ? box_rows : 1)},
                   steps[] = {1, 1, 1};
  const auto type = stack.element_size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const auto swizzle = box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                         : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto promotion =
      box_bytes == 128 || whole_lines ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_NONE;
  const CUresult result =
      encode(map, type, 3, const_cast<void*>(stack.data), shape, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace jaxsparse
