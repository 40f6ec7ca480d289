// The host's view of the GPU: what it is, how to launch on it, and how to describe a matrix to its TMA.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <string>

#include "common/types.h"

#define JAXSPARSE_TRY(call)                                                   \
  do {                                                                        \
    if (const cudaError_t error = (call); error != cudaSuccess) return error; \
  } while (false)

namespace jaxsparse {

constexpr int kHopperShared = 227 * 1024;   // the most shared memory that a block gets on sm_90
constexpr int kPortableShared = 99 * 1024;  // and on the smallest GPU from sm_80 on
constexpr int kMaxCluster = 8;
constexpr int kMostClustered = 8;  // blocks of clusters on a multiprocessor, however small they are

struct Device {
  bool hopper;
  int multiprocessors;
  // The rest is known only on Hopper.
  double bytes_per_microsecond;  // of its memory, at best
  // By cluster size, how many clusters run at once when a block fills its multiprocessor.
  // A cluster lies within one group of multiprocessors, so the larger sizes leave some idle.
  int clusters[kMaxCluster + 1];
  int shared_clusters[kMostClustered + 1][kMaxCluster + 1];  // the same, when so many blocks fill one
  int ordinal;
};

// Why the kernels cannot run on this GPU, or nothing if they can. Creates no context.
std::string device_problem(int ordinal);

// Describes the current device. Only a thread's first call for a device asks the driver.
cudaError_t current_device(Device* device);

struct Launch {
  cudaStream_t stream;
  int64_t blocks;
  int threads;
  int shared = 0;
  int shared_limit = kPortableShared;  // the same in every launch of a kernel, since threads launch at once
  int cluster = 1;
  bool early = false;  // may start while the kernel before it runs: see ptx::launch_dependents
};

cudaError_t launch(const void* kernel, const Launch& config, const void* argument);

template <typename Argument>
cudaError_t launch(void (*kernel)(Argument), const Launch& config, const Argument& argument) {
#ifdef JAXSPARSE_EMULATED
  return emulate(config, [&] { kernel(argument); });
#else
  return launch(reinterpret_cast<const void*>(kernel), config, &argument);
#endif
}

// A stack of row-major matrices. What is stored past `rows` and `columns` reads as zeros.
struct Stack {
  const void* data;
  int element_size, matrices, stored_rows, stored_columns, rows, columns;
  bool across = false;  // a box has one row of each of its matrices, and not the rows of one
};

// Describes it to TMA in swizzled boxes, whose rows have 32, 64 or 128 bytes. Needs 16-byte aligned rows.
// With `whole_lines`, L2 fetches 128 bytes for a shorter row too, which pays if other boxes want the rest.
cudaError_t make_map(CUtensorMap* map, const Stack& stack, int box_rows, int box_bytes = 128,
                     bool whole_lines = false);

}  // namespace jaxsparse
