// Which kernel runs a block product. On Hopper, that is the plan with the lowest estimate. The other rules
// are fitted to the output of benchmarks/time_plans.cu on an H100.
#include <algorithm>
#include <optional>

#include "block/cost_model.h"
#include "block/cost_weights.h"

namespace jaxsparse::block {
namespace {

constexpr int kSplitKs[] = {1, 2, 3, 4, 6, 8};

// What the Hopper kernels ask in common. wgmma reads 8 bits only along k.
bool suits_squares(const Matmul& p, int side) {
  return (size_of(p.dtype) == 2 || (size_of(p.dtype) == 1 && !p.x_tokens_last)) && p.block_k % side == 0 &&
         p.width % side == 0 && rows_aligned(p.x, p.x_extent(), p.dtype) && is_aligned(p.values, 16) &&
         int64_t{p.matrices} * p.walk.blocks <= kMaxDimension;
}

bool suits_persistent(const Matmul& p, const TileShape& tile) {
  return suits_squares(p, tile.block_k) &&
         (size_of(p.out.dtype) > 2 || rows_aligned(p.out.y, p.y_extent(), p.out.dtype));
}

bool suits_split_k(const Matmul& p, const TileShape& tile) {
  return suits_squares(p, tile.block_k) && !p.x_tokens_last && !p.y_tokens_last;
}

bool suits_tiled(const Matmul& p) {
  return suits_tensor_cores(p.block_k, p.width, size_of(p.dtype)) && p.dtype != DType::kF8 &&
         !p.x_tokens_last && !p.y_tokens_last;
}

bool suits_segments(const Sampled& p, const TileShape& tile) {
  return size_of(p.dtype) == 2 && p.height % tile.tokens == 0 && p.width % tile.tokens == 0 &&
         rows_aligned(p.a, p.a_extent(), p.dtype) && rows_aligned(p.b, p.b_extent(), p.dtype) &&
         is_aligned(p.values, 16);
}

bool suits_tiled(const Sampled& p) {
  return size_of(p.dtype) == 2 && suits_tensor_cores(p.height, p.width, 2);
}

// The last of a list that passes a test.
template <typename Test>
std::optional<TileShape> largest(const std::vector<TileShape>& tiles, Test test) {
  const auto found = std::find_if(tiles.rbegin(), tiles.rend(), test);
  return found == tiles.rend() ? std::nullopt : std::optional(*found);
}

// Makes a plan with as many stages as let a multiprocessor's blocks run at once. More than a few gain
// nothing.
Plan split_k_plan(const Matmul& p, const TileShape& tile, int split_k, const Device& device) {
  const int resident =
      std::min(4.0, 1 + (count_tiles(p, tile) * split_k - 1) / count_usable(split_k, device));
  const int stage = stage_bytes(p, tile),
            fit = (kSharedPerMultiprocessor / resident - kSharedPerBlock) / stage;
  return {Kernel::kSplitK, tile, split_k, std::clamp(fit, 3, stage < 8192 || resident == 1 ? 6 : 4)};
}

// The most parts of a strip with which all blocks still run at once.
int widest_split(const Matmul& p, const TileShape& tile, const Device& device) {
  int split_k = 1;
  for (const int parts : kSplitKs) {
    const int resident = parts > 4 ? 1 : count_fitting(p, tile, 3);
    if (device.clusters[parts] > 0 && parts <= 2 * count_squares(p, tile) &&
        count_tiles(p, tile) * parts <= resident * count_usable(parts, device))
      split_k = parts;
  }
  return split_k;
}

// The estimates cannot see that some strips are far longer than the rest, as they are in pruned models. So
// few tokens always take the widest split, and much work the persistent kernel, which starts with the longest
// strips.
constexpr int kFewTokens = 32, kManyTokens = 512, kManySquares = 48;

void add_split_k(std::vector<Plan>& plans, const Matmul& p, const TileShape& tile, const Device& device) {
  if (tile.tokens < std::min(p.m / 4, 64) || round_up(int64_t{p.m}, tile.tokens) > 1.25 * p.m + 31) return;
  const int widest = widest_split(p, tile, device);
  plans.push_back(split_k_plan(p, tile, widest, device));
  if (widest > 1 && p.m > kFewTokens) plans.push_back(split_k_plan(p, tile, widest / 2, device));
}

// The largest tile that is not mostly empty and still occupies the GPU, or else the smallest.
Plan choose_tiled(const Matmul& p, const Device& device) {
  const auto tile = largest(tiled_tiles(), [&](const TileShape& tile) {
    const double blocks =
        double(p.matrices) * ceil_div(p.m, tile.tokens) * p.walk.lines * ceil_div(p.width, tile.features);
    return (tile.tokens / 2 < p.m || tile.tokens == 16) &&
           (tile.features / 2 < p.width || tile.features == 32) && blocks >= device.multiprocessors;
  });
  return {Kernel::kTiled, tile.value_or(tiled_tiles().front())};
}

// Returns a cost in proportion to the time: the waves of blocks, each of which loads its squares' slices and
// a few more.
int64_t estimate_segments(const Sampled& p, const TileShape& tile, const Device& device) {
  const int64_t entries = int64_t{p.matrices} * p.walk.blocks * p.height * p.width;
  return ceil_div(entries, tile.features * tile.tokens * device.multiprocessors) * (tile.features + 110);
}

}  // namespace

std::vector<Plan> hopper_plans(const Matmul& p, const Device& device) {
  const int side = suits_squares(p, 64) ? 64 : 32;
  std::vector<Plan> plans;
  for (const TileShape& tile : persistent_tiles()) {
    if (tile.block_k != side || !suits_persistent(p, tile)) continue;
    if (p.m <= tile.tokens / 2 && suits_split_k(p, tile)) continue;
    plans.push_back({Kernel::kPersistent, tile});
    if (p.m > tile.tokens && device.clusters[2] > 0)
      plans.push_back({Kernel::kPersistent, tile, 1, 0, /*multicast=*/true});
    const double waves = count_tiles(p, tile) / device.multiprocessors;
    if (p.m > kManyTokens && waves >= 0.75 && waves * count_squares(p, tile) >= kManySquares) return plans;
  }
  for (const TileShape& tile : split_k_tiles()) {
    if (tile.block_k == side && suits_split_k(p, tile)) add_split_k(plans, p, tile, device);
  }
  return plans;
}

std::vector<Plan> every_plan(const Matmul& p, const Device& device) {
  std::vector<Plan> plans = {{Kernel::kGeneral}};
  for (const TileShape& tile : tiled_tiles()) {
    if (suits_tiled(p)) plans.push_back({Kernel::kTiled, tile});
  }
  if (!device.hopper) return plans;
  for (const TileShape& tile : split_k_tiles()) {
    const bool sensible =
        (tile.tokens / 4 < p.m || tile.tokens == 16) && (tile.tokens * 4 > p.m || tile.tokens >= 64);
    for (const int split_k : kSplitKs) {
      if (sensible && suits_split_k(p, tile) &&
          (split_k == 1 || count_tiles(p, tile) * split_k < 8 * device.multiprocessors))
        plans.push_back(split_k_plan(p, tile, split_k, device));
    }
  }
  for (const TileShape& tile : persistent_tiles()) {
    for (const bool multicast : {false, true}) {
      if (suits_persistent(p, tile)) plans.push_back({Kernel::kPersistent, tile, 1, 0, multicast});
    }
  }
  return plans;
}

std::vector<Plan> every_plan(const Sampled& p, const Device& device) {
  std::vector<Plan> plans = {{Kernel::kGeneral}};
  for (const TileShape& tile : sampled_tiles()) {
    if (suits_tiled(p)) plans.push_back({Kernel::kTiled, tile});
  }
  for (const TileShape& tile : segment_tiles()) {
    if (device.hopper && suits_segments(p, tile)) plans.push_back({Kernel::kSegments, tile});
  }
  return plans;
}

Plan choose_plan(const Matmul& p, const Device& device, bool portable) {
  const std::vector<Plan> plans = device.hopper && !portable ? hopper_plans(p, device) : std::vector<Plan>();
  if (!plans.empty()) return cheapest(plans, p, device, kCostWeights);
  return suits_tiled(p) ? choose_tiled(p, device) : Plan{Kernel::kGeneral};
}

Plan choose_plan(const Sampled& p, const Device& device, bool portable) {
  std::optional<TileShape> best;
  for (const TileShape& tile : segment_tiles()) {
    if (device.hopper && !portable && suits_segments(p, tile) &&
        (!best || estimate_segments(p, tile, device) < estimate_segments(p, *best, device)))
      best = tile;
  }
  if (best) return {Kernel::kSegments, *best};
  if (!suits_tiled(p)) return {Kernel::kGeneral};
  const auto tile = largest(sampled_tiles(), [&](const TileShape& tile) {
    return tile.tokens / 2 < p.height && tile.features / 2 < p.width;
  });
  return {Kernel::kTiled, tile.value_or(sampled_tiles().front())};
}

cudaError_t matmul(const Matmul& p, const Plan& plan, const Device& device, void* scratch,
                   cudaStream_t stream) {
  if (plan.kernel == Kernel::kPersistent) return matmul_persistent(p, plan, device, scratch, stream);
  if (plan.kernel == Kernel::kSplitK) return matmul_split_k(p, plan, stream);
  return plan.kernel == Kernel::kTiled ? matmul_tiled(p, plan, stream) : matmul_general(p, stream);
}

cudaError_t sampled(const Sampled& p, const Plan& plan, cudaStream_t stream) {
  if (plan.kernel == Kernel::kSegments) return sampled_segments(p, plan, stream);
  return plan.kernel == Kernel::kTiled ? sampled_tiled(p, plan, stream) : sampled_general(p, stream);
}

}  // namespace jaxsparse::block
