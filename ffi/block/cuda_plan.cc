// Which kernel runs a block product. The rules are fitted to the output of benchmarks/time_plans.cu on an
// H100, over five weight shapes, three block sizes and 8 to 4096 tokens.
#include <algorithm>
#include <optional>

#include "block/cuda_kernels.h"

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

double count_tiles(const Matmul& p, const TileShape& tile) {
  return double(p.matrices) * ceil_div(p.m, tile.tokens) * ceil_div(p.n, tile.features);
}

// Makes a plan with as many stages as let a multiprocessor's blocks run at once. More than a few gain
// nothing.
Plan split_k_plan(const Matmul& p, const TileShape& tile, int split_k, const Device& device) {
  const int resident = std::min(4.0, 1 + (count_tiles(p, tile) * split_k - 1) / device.multiprocessors);
  const int stage = tile.block_k * (tile.tokens * size_of(p.dtype) + tile.features * size_of(p.values_dtype));
  const int fit = (kHopperShared / resident - 1024) / stage;
  return {Kernel::kSplitK, tile, split_k, std::clamp(fit, 3, stage < 8192 || resident == 1 ? 6 : 4)};
}

std::optional<Plan> choose_split_k(const Matmul& p, const Device& device) {
  // Returns the average number of squares in a strip.
  const auto squares = [&](const TileShape& tile) {
    return double(p.walk.blocks) / p.walk.lines * p.block_k / tile.block_k;
  };
  // The tallest tile reads the values less often, but pays only where every multiprocessor has long to work.
  const auto tile = largest(split_k_tiles(), [&](const TileShape& tile) {
    return suits_split_k(p, tile) && (tile.tokens / 2 < p.m || tile.tokens == 16) &&
           (tile.tokens <= 64 || count_tiles(p, tile) * squares(tile) >= 30 * device.multiprocessors);
  });
  if (!tile) return std::nullopt;
  int split_k = 1;
  for (const int parts : kSplitKs) {
    const int resident = parts > 4 ? 1 : tile->tokens <= 32 ? 4 : 2;
    if (device.clusters[parts] > 0 && parts <= 2 * squares(*tile) &&
        count_tiles(p, *tile) * parts <= resident * device.multiprocessors)
      split_k = parts;
  }
  return split_k_plan(p, *tile, split_k, device);
}

std::optional<Plan> choose_on_hopper(const Matmul& p, const Device& device) {
  const std::optional<Plan> split_k = choose_split_k(p, device);
  const auto tile =
      largest(persistent_tiles(), [&](const TileShape& tile) { return suits_persistent(p, tile); });
  if (!tile ||
      (split_k && (p.m <= tile->tokens / 2 || count_tiles(p, *tile) < 0.75 * device.multiprocessors)))
    return split_k;
  // Small squares are too little of the traffic to share, and a partner with no tokens is a loss.
  const int down = ceil_div(p.m, tile->tokens);
  Plan plan = {Kernel::kPersistent, *tile};
  plan.multicast = device.clusters[2] > 0 && tile->block_k == 64 && (down % 2 == 0 || down > 32);
  return plan;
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
  if (const auto plan = device.hopper && !portable ? choose_on_hopper(p, device) : std::nullopt) return *plan;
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
