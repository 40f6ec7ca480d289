// The terms of gemm/cost_model.h for the bitmap plans. Decoding takes as long for any pattern, and the host
// knows the capacity, so they hold for all patterns alike.
#pragma once

#include "bitmap/cuda_kernels.h"
#include "gemm/cost_model.h"

namespace jaxsparse::bitmap {

// Which row of weights a plan takes: kStream in 16 bits or in float32, or kTiled with two or four slabs a
// stage.
inline int cost_class(const Matmul& p, const Plan& plan) {
  if (plan.kernel == Kernel::kStream) return p.dtype == DType::kF32;
  return 2 + (plan.tile.features * plan.tile.block_k > 4 * kTileEntries);
}

Terms cost_terms(const Matmul& p, const Plan& plan, const Device& device);

}  // namespace jaxsparse::bitmap
