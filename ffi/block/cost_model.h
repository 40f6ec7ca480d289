// The terms of gemm/cost_model.h for the block plans. The host knows only how many blocks a matrix has, so
// they assume that those lie at random.
#pragma once

#include "block/cuda_kernels.h"
#include "gemm/cost_model.h"

namespace jaxsparse::block {

// Which row of weights a plan takes: split-k or persistent, with squares of 32 or 64.
inline int cost_class(const Matmul&, const Plan& plan) {
  return 2 * (plan.tile.block_k == 64) + (plan.kernel == Kernel::kPersistent);
}

inline double count_tiles(const Matmul& p, const TileShape& tile) {
  return double(p.matrices) * ceil_div(p.m, tile.tokens) * ceil_div(p.n, tile.features);
}

// The average number of squares in a strip.
inline double count_squares(const Matmul& p, const TileShape& tile) {
  return double(p.walk.blocks) / p.walk.lines * p.block_k / tile.block_k;
}

// The shared memory of one stage of the split-k kernel.
int stage_bytes(const Matmul& p, const TileShape& tile);

// How many blocks of that kernel a multiprocessor runs at once, if each has so many stages.
int count_fitting(const Matmul& p, const TileShape& tile, int stages);

Terms cost_terms(const Matmul& p, const Plan& plan, const Device& device);

}  // namespace jaxsparse::block
