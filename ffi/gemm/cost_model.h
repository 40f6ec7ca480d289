// The form of the estimates by which formats choose among their Hopper plans. Each format has terms of its
// own, and weights that benchmarks/fit_plans.py fits to the output of benchmarks/time_plans.cu.
//
// The main loop has three limits: the tensor cores and their shared memory, what a multiprocessor can take
// in, and device memory. Each is a weighted sum of terms, and the largest sets most of the loop's time. What
// happens before and after the loop is a fourth such sum.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "gemm/tile_scheduler.h"

namespace jaxsparse {

// A multiprocessor's shared memory, and what each of its blocks takes beside its stages.
constexpr int kSharedPerMultiprocessor = kHopperShared + 1024, kSharedPerBlock = 1024 + 256;

constexpr int kLimits = 3, kTermsEach = 12;

// For each limit, and then for the rest. Unused terms are zero.
using Terms = std::array<std::array<double, kTermsEach>, kLimits + 1>;
using CostWeights = double[kLimits + 1][kTermsEach];

// The multiprocessors that clusters of so many blocks can use.
inline int count_usable(int split_k, const Device& device) {
  return std::max(1, device.clusters[split_k] * split_k);
}

// Rises from 0 to 1 as the part of x that blocks read together grows from so many megabytes to twice that.
template <typename Product>
double outgrows(const Product& p, double megabytes) {
  return std::clamp(1e-6 * std::min(p.m, Grid::kBandTokens) * p.k * size_of(p.dtype) / megabytes - 1, 0.0,
                    1.0);
}

inline double estimate_microseconds(const Terms& terms, const CostWeights& weights) {
  const auto total = [&](int i) {
    return std::inner_product(terms[i].begin(), terms[i].end(), weights[i], 0.0);
  };
  double fourth_powers = 0;
  for (int i = 0; i < kLimits; ++i) fourth_powers += std::pow(total(i), 4);
  return std::sqrt(std::sqrt(fourth_powers)) + total(kLimits);
}

// Returns the first of the plans with the lowest estimate. Their format defines cost_class and cost_terms.
template <typename Product, typename Plan>
Plan cheapest(const std::vector<Plan>& plans, const Product& p, const Device& device,
              const CostWeights* weights) {
  Plan best = {};
  double least_time = INFINITY;
  for (const Plan& plan : plans) {
    const double time = estimate_microseconds(cost_terms(p, plan, device), weights[cost_class(p, plan)]);
    if (time < least_time) best = plan, least_time = time;
  }
  return best;
}

}  // namespace jaxsparse
