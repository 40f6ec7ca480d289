// Estimates the time of a Hopper plan. benchmarks/fit_plans.py fits the weights in cost_weights.h to the
// output of benchmarks/time_plans.cu, which prints the terms of each plan beside its time.
//
// The main loop has three limits: the tensor cores and their shared memory, what a multiprocessor can take
// in, and device memory. Each is a weighted sum of terms, and the largest sets most of the loop's time. What
// happens before and after the loop is a fourth such sum.
#pragma once

#include <array>

#include "semi/cuda_kernels.h"

namespace jaxsparse::semi {

// A multiprocessor's shared memory, and what each of its blocks takes beside its stages.
constexpr int kSharedPerMultiprocessor = kHopperShared + 1024, kSharedPerBlock = 1024 + 256;

constexpr int kLimits = 3, kTermsEach = 8;

// For each limit, and then for the rest. Unused terms are zero.
using Terms = std::array<std::array<double, kTermsEach>, kLimits + 1>;

// Which row of weights a plan takes: split-k or persistent, for 16-bit values, widened ones, or 8 bits by 8.
// The last three rows are for persistent plans that divide tiles.
int cost_class(const Matmul& p, const Plan& plan);

int64_t count_blocks(const Matmul& p, const Plan& plan);

// The blocks that the busiest multiprocessor runs, together or one after the other.
int64_t count_waves(const Matmul& p, const Plan& plan, const Device& device);

// What each entry of the dense weight takes: half a value, and a bit of meta.
inline double bytes_per_entry(const Matmul& p) { return 0.5 * size_of(p.values_dtype) + 0.125; }

// The shared memory of one stage.
int stage_bytes(const Matmul& p, const TileShape& tile);

Terms cost_terms(const Matmul& p, const Plan& plan, const Device& device);

// Returns infinity for a class that has no weights, so that only plans of a kind that has been timed are
// chosen.
double estimate_microseconds(const Matmul& p, const Plan& plan, const Device& device);

}  // namespace jaxsparse::semi
