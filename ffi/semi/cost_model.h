// The terms of gemm/cost_model.h for the 2:4 plans.
#pragma once

#include "gemm/cost_model.h"
#include "semi/cuda_kernels.h"

namespace jaxsparse::semi {

// Which row of weights a plan takes. There are three each for 16-bit values, widened 8-bit ones, 8 bits by 8,
// and 4-bit values: split-k plans, persistent plans, and persistent plans that divide tiles.
int cost_class(const Matmul& p, const Plan& plan);

int64_t count_blocks(const Matmul& p, const Plan& plan);

// The blocks that the busiest multiprocessor runs, together or one after the other.
int64_t count_waves(const Matmul& p, const Plan& plan, const Device& device);

// What each entry of the dense weight takes: half a value, and a bit of meta.
inline double bytes_per_entry(const Matmul& p) { return bits_of(p.values_dtype) / 16.0 + 0.125; }

// The shared memory of one stage.
int stage_bytes(const Matmul& p, const TileShape& tile);

Terms cost_terms(const Matmul& p, const Plan& plan, const Device& device);

}  // namespace jaxsparse::semi
