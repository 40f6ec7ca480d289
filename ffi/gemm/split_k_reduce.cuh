// The reduction of split-k kernels. The partial sums of a cluster meet in shared memory, in a fixed order.
#pragma once

#include "common/device.h"
#include "common/ptx_sm90.cuh"

namespace jaxsparse {

// Prefetches scales and bias at the start of such a kernel, which is so short that a late trip to memory
// would show. Each thread asks for one feature's.
DEVICE void prefetch_numbers(const Output& out, int matrix, int feature, int n) {
  if (feature >= n) return;
  if (out.scale) ptx::prefetch_near(out.scale + int64_t{matrix} * n + feature);
  if (out.bias)
    ptx::prefetch_near(static_cast<const char*>(out.bias) + int64_t{feature} * size_of(out.bias_dtype));
}

// The sum of `mine`, which lies in shared memory, and what lies there in the others of `blocks`. Remote loads
// are slow, so all start before any is used.
template <typename S>
DEVICE Vector<S, 4> reduce_over_cluster(const Vector<S, 4>& mine, int blocks) {
  if (blocks == 1) return mine;
  Vector<float, 4> loaded[kMaxCluster] = {};
#pragma unroll
  for (int owner = 0; owner < kMaxCluster; ++owner) {
    if (owner < blocks) loaded[owner] = ptx::load_remote(ptx::in_block(ptx::shared_address(&mine), owner));
  }
  Vector<S, 4> total = {};
#pragma unroll
  for (int i = 0; i < 4 * kMaxCluster; ++i) total.at[i % 4] += bit_cast<S>(loaded[i / 4].at[i % 4]);
  return total;
}

}  // namespace jaxsparse
