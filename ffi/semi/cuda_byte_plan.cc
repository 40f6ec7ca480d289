// Which kernel runs a product of 8-bit values, and how. The constants are fitted to the output of
// benchmarks/time_plans.cu on an H100, over five weight shapes and 1 to 4096 tokens.
#include <algorithm>
#include <cmath>

#include "semi/cuda_kernels.h"

namespace jaxsparse::semi {
namespace {

int64_t count_blocks(const Matmul& p, const Plan& plan) {
  const int across = round_up(ceil_div(p.n, plan.tile.features), plan.paired ? 2 : 1);
  return int64_t{p.matrices} * ceil_div(p.m, plan.tile.tokens) * across * plan.split;
}

// Picoseconds for each weight that passes through registers, and for each byte of x that wgmma reads.
struct Costs {
  double weight, read;
};
constexpr Costs kSplit = {7.17, 6.33}, kWidenedSplit = {12.9, 6.26}, kPersistent = {0.89, 7.46},
                kWidenedPersistent = {17.2, 4.17};

// Microseconds, less what all plans pay alike. The larger of two limits sets most of it.
double estimate(const Matmul& p, const Plan& plan, const Device& device) {
  const bool persistent = plan.kernel == Kernel::kBytePersistent, widened = size_of(p.dtype) == 2;
  const int cluster = plan.paired ? 2 : plan.split, features = plan.tile.features, tokens = plan.tile.tokens;
  const int64_t blocks = count_blocks(p, plan);
  const double busiest = ceil_div(blocks, device.clusters[cluster] * cluster),
               mean = double(blocks) / device.multiprocessors;
  const int depth = plan.tile.depth / size_of(p.dtype), steps = ceil_div(ceil_div(p.k, depth), plan.split);

  const Costs costs = persistent ? (widened ? kWidenedPersistent : kPersistent)
                      : widened  ? kWidenedSplit
                                 : kSplit;
  const double step = 1e-6 * features * (costs.weight * depth + costs.read * tokens * plan.tile.depth / 64) +
                      (persistent ? 0 : 0.019);
  const double multiplying = (0.75 * busiest + 0.25 * mean) * steps * step;
  const double streaming = 1.1 * p.matrices *
                           (0.625 * p.k * p.n + 1.0 * p.m * p.k * size_of(p.dtype) + 2.0 * p.m * p.n) /
                           device.bytes_per_microsecond;
  const double loop = std::sqrt(std::hypot(multiplying * multiplying, streaming * streaming));
  return loop + busiest * features * std::min(tokens, p.m) *
                    (persistent        ? 56e-6
                     : plan.split == 1 ? 206e-6
                                       : 182e-6);
}

}  // namespace

std::vector<Plan> byte_hopper_plans(const Matmul& p, const Device& device) {
  constexpr double kBytesInFlight = 6.2e6;
  std::vector<Plan> plans;
  for (const TileShape& tile : byte_split_tiles()) {
    if ((tile.tokens / 2 >= p.m && tile.tokens > 8) || tile.tokens < std::min(p.m, 64)) continue;
    const int depth = tile.depth / size_of(p.dtype);
    for (const int split : {1, 2, 3, 4, 6, 8}) {
      if (split > 1 && (split * depth > p.k || device.clusters[split] == 0)) break;
      Plan plan = {Kernel::kByteSplit, tile, split};
      const double in_flight = kBytesInFlight * ceil_div(p.m, tile.tokens) / count_blocks(p, plan);
      plan.stages = std::clamp(1.5 + in_flight / (0.625 * tile.features * depth), 3.0, 6.0);
      plans.push_back(plan);
    }
  }
  for (const TileShape& tile : byte_persistent_tiles()) {
    if (tile.tokens / 2 >= p.m) continue;
    Plan plan = {Kernel::kBytePersistent, tile};
    plan.paired =
        p.n > tile.features && device.clusters[2] > 0 && count_blocks(p, plan) > device.multiprocessors;
    plans.push_back(plan);
  }
  return plans;
}

Plan choose_byte_plan(const Matmul& p, const Device& device, bool portable) {
  if (portable || !device.hopper || !rows_aligned(p)) {
    const auto& tiles = byte_tiled_tiles();
    const auto useful = std::find_if(tiles.rbegin(), tiles.rend() - 1, [&](const TileShape& tile) {
      return tile.tokens / 2 < p.m &&
             count_blocks(p, {Kernel::kByteTiled, tile}) >= 0.4 * device.multiprocessors;
    });
    return {Kernel::kByteTiled, *useful};
  }
  const std::vector<Plan> plans = byte_hopper_plans(p, device);
  return *std::min_element(plans.begin(), plans.end(), [&](const Plan& a, const Plan& b) {
    return estimate(p, a, device) < estimate(p, b, device);
  });
}

}  // namespace jaxsparse::semi
