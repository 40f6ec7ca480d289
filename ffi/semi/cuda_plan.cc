// Chooses the kernel that runs a product, and its tile. On Hopper, that is the plan with the lowest estimate.
#include <algorithm>
#include <climits>
#include <cmath>
#include <map>

#include "semi/cost_model.h"
#include "semi/cost_weights.h"

namespace jaxsparse::semi {
namespace {

int64_t count_tiles(const Matmul& p, const TileShape& tile) {
  return count_blocks(p, {Kernel::kTiled, tile});
}

// Enough stages to cover memory's latency, and no more: a deeper queue of loads makes memory slower.
int split_k_stages(const Matmul& p, const Plan& plan, const Device& device) {
  constexpr double kBytesInFlight = 6.2e6;
  const double weights = bytes_per_entry(p) * plan.tile.features * inputs_per_stage(p, plan.tile);
  const double wanted = kBytesInFlight * ceil_div(p.m, plan.tile.tokens) / count_blocks(p, plan) / weights;
  const int stage = stage_bytes(p, plan.tile), most = (kSharedPerMultiprocessor - kSharedPerBlock) / stage;
  // A kernel that decodes hands a stage back one step later, and so needs one more.
  if (size_of(p.values_dtype) == 1) return std::min<int>(most, std::clamp(1.5 + wanted, 3.0, 6.0));
  const double fit = (kSharedPerMultiprocessor / count_waves(p, plan, device) - kSharedPerBlock) / stage;
  return std::clamp(std::min(std::round(wanted), fit), 3.0, 8.0);
}

// Whether tiles of this height cover the tokens with little to spare.
bool suits_tokens(const Matmul& p, const TileShape& tile) {
  if (p.m <= 32) return tile.tokens >= p.m && (tile.tokens / 2 < p.m || tile.tokens == 8);
  return tile.tokens >= std::clamp(p.m / 4, 32, 64) &&
         round_up(int64_t{p.m}, tile.tokens) <= std::max(1.5 * p.m, 64.0);
}

// The largest tile that is not mostly empty and still occupies the GPU, if there is one.
const TileShape* largest_useful(const Matmul& p, const Device& device, const std::vector<TileShape>& tiles) {
  const auto found = std::find_if(tiles.rbegin(), tiles.rend(), [&](const TileShape& tile) {
    return (tile.tokens / 2 < p.m || tile.tokens == 8) &&
           count_tiles(p, tile) >= 0.8 * device.multiprocessors;
  });
  return found == tiles.rend() ? nullptr : &*found;
}

// Plans a kernel whose warps split k: few enough that all blocks run at once, 16 warps to a multiprocessor.
Plan split_among_warps(Kernel kernel, const TileShape& tile, const Matmul& p, const Device& device) {
  const int64_t resident = ceil_div(count_tiles(p, tile), device.multiprocessors);
  return {kernel, tile, std::min(resident == 1 ? 16 : resident == 2 ? 8 : 4, ceil_div(p.k, tile.block_k))};
}

Plan decoded_plan(const Matmul& p, const Device& device) {
  const auto& tiles = decoded_tiles();
  const auto useful = std::find_if(tiles.rbegin(), tiles.rend() - 1, [&](const TileShape& tile) {
    return tile.tokens / 2 < p.m && count_tiles(p, tile) >= 0.4 * device.multiprocessors;
  });
  return {Kernel::kDecoded, *useful};
}

Plan portable_plan(const Matmul& p, const Device& device) {
  if (size_of(p.values_dtype) == 1) return decoded_plan(p, device);
  if (const TileShape* tile = largest_useful(p, device, tiled_tiles())) return {Kernel::kTiled, *tile};
  const TileShape* useful = largest_useful(p, device, stream_tiles());
  return split_among_warps(Kernel::kStream, useful ? *useful : stream_tiles().front(), p, device);
}

Plan scalar_plan(const Matmul& p, const Device& device) {
  const auto& tiles = scalar_tiles();
  const auto fits =
      std::find_if(tiles.begin(), tiles.end() - 1, [&](const TileShape& tile) { return p.m <= tile.tokens; });
  return split_among_warps(Kernel::kScalar, *fits, p, device);
}

// Adds a persistent plan, and each way of dividing its last tiles that saves enough to be worth weighing.
void add_persistent(std::vector<Plan>& plans, Plan plan, const Matmul& p, const Device& device,
                    int64_t scratch_size) {
  plans.push_back(plan);
  if (scratch_size == 0 || count_blocks(p, plan) > kMaxDimension) return;
  const double whole = persistent_schedule(p, plan, device).waves();
  double narrower = whole;  // the waves of the last plan that was added
  for (const int tail_split : {2, 3, 4, kStreamK}) {
    plan.tail_split = tail_split;
    // Stream-K differs from the widest split only where there are two waves to deal out.
    if (tail_split == kStreamK && whole == 1) break;
    const double waves = persistent_schedule(p, plan, device).waves();
    const double saved = (tail_split == kStreamK ? whole : narrower) - waves;
    if (saved * p.k < kLeastSavedK || whole - waves < whole / kMostSharingWaves ||
        scratch_bytes(p, plan, device) > scratch_size)
      continue;
    plans.push_back(plan), narrower = waves;
  }
}

}  // namespace

HopperKernels hopper_kernels(const Matmul& p) {
  if (p.values_dtype == DType::kI4) return hopper_kernels_4bit();
  if (p.groups.scales) return hopper_kernels_8bit_groups();
  return size_of(p.values_dtype) == 1 ? hopper_kernels_8bit() : hopper_kernels_16bit();
}

int64_t scratch_bytes(const Matmul& p, const Plan& plan, const Device& device) {
  if (plan.tail_split == 1) return 0;
  const int blocks = persistent_schedule(p, plan, device).workers() * (plan.multicast ? 2 : 1);
  return fixup_bytes(blocks, plan.tile.features, plan.tile.tokens);
}

std::vector<Plan> hopper_plans(const Matmul& p, const Device& device, int64_t scratch_size) {
  const HopperKernels kernels = hopper_kernels(p);
  std::vector<Plan> plans;
  for (const TileShape& tile : kernels.split_k_tiles) {
    for (const int split_k : {1, 2, 3, 4, 5, 6, 8}) {
      if (!suits_tokens(p, tile) ||
          (split_k > 1 && (split_k * inputs_per_stage(p, tile) > p.k || device.clusters[split_k] == 0)))
        break;
      Plan plan = {Kernel::kSplitK, tile, split_k};
      plan.stages = split_k_stages(p, plan, device);
      // With many waves of blocks, a persistent kernel is always the faster.
      if (count_waves(p, plan, device) <= (split_k == 1 ? 6 : 3) || (split_k == 1 && p.m < 128))
        plans.push_back(plan);
    }
  }
  for (const TileShape& tile : kernels.persistent_tiles) {
    if (p.m <= tile.tokens / 2) continue;
    Plan plan = {Kernel::kPersistent, tile};
    add_persistent(plans, plan, p, device, scratch_size);
    // Blocks that multicast wait for each other, which one wave repays only if x strains L2.
    const bool may_pay = count_waves(p, plan, device) > 1 || 1.0 * p.m * p.k * size_of(p.dtype) > 16e6;
    plan.multicast = true;
    if (may_pay && p.n > tile.features && device.clusters[2] > 0)
      add_persistent(plans, plan, p, device, scratch_size);
  }
  return plans;
}

int ragged_tokens(const Matmul& p, const std::vector<TileShape>& tiles) {
  // A group leaves half a tile empty on average, and a tile takes as long as if it had so many more tokens.
  constexpr double kOverhead = 48;
  const auto cost = [mean = evened(p).m](const TileShape& tile) {
    return std::max(1.0, 1.0 * mean / tile.tokens + 0.5) * (tile.tokens + kOverhead);
  };
  return std::min_element(tiles.begin(), tiles.end(), [&](auto& a, auto& b) { return cost(a) < cost(b); })
      ->tokens;
}

namespace {

// Returns the lowest tile of this width that has so many tokens, or else the tallest.
TileShape holding(const std::vector<TileShape>& tiles, int features, int tokens) {
  TileShape found = {};
  for (const TileShape& tile : tiles) {
    if (tile.features == features && found.tokens < tokens) found = tile;
  }
  return found;
}

// A tile should hold most groups whole. Empty rows cost little while memory is the limit, as it is for longer
// with 16-bit values. benchmarks/time_ragged_plans.cu times the other plans.
Plan ragged_plan(const Matmul& p, const Device& device) {
  constexpr int kMostSplitK = 96, kMostNarrow = 224, kFew = 48;  // tokens
  const HopperKernels kernels = hopper_kernels(p);
  const std::vector<TileShape>& tiles = kernels.persistent_tiles;
  const bool decodes = size_of(p.values_dtype) == 1;
  Matmul even = evened(p);
  const int64_t mean = even.m, snug = mean + (mean <= kFew ? least<int64_t>(mean, 16) : mean / 2);
  const int roomy = least<int64_t>(p.m, decodes ? snug : mean * 7 / 4);
  const TileShape tile =
      holding(tiles, (roomy <= kMostNarrow ? tiles.front() : tiles.back()).features, roomy);
  if (count_tiles(even, tile) >= device.multiprocessors &&
      (!decodes || (mean > 32 && tile.tokens < 2 * mean))) {
    const bool shares_x = !decodes || tile.tokens > 128;
    return {Kernel::kPersistent, tile, 1, 0, shares_x && p.n > tile.features && device.clusters[2] > 0};
  }
  int tokens = INT_MAX;
  for (const TileShape& each : kernels.split_k_tiles) {
    if (each.tokens >= least<int64_t>(std::min(kMostSplitK, p.m), decodes ? snug : mean * 4 / 3))
      tokens = std::min(tokens, each.tokens);
  }
  even.m = std::min(tokens, 127);  // below which any number of blocks has a split-k plan
  std::vector<Plan> plans;
  for (const Plan& plan : hopper_plans(even, device, 0)) {
    if (plan.kernel == Kernel::kSplitK && plan.tile.tokens == tokens) plans.push_back(plan);
  }
  Plan plan = cheapest(plans, even, device, kCostWeights);
  // A fourth stage pays, and for taller tiles a fifth, as long as they take no block from a multiprocessor
  // that has two.
  const auto fitting = [&](int blocks) {
    return (kSharedPerMultiprocessor / blocks - kSharedPerBlock) / stage_bytes(p, plan.tile);
  };
  if (decodes)
    plan.stages =
        std::max(plan.stages, least<int>(4 + (tokens > 32), fitting(plan.tile.features > 128 ? 1 : 2)));
  return plan;
}

}  // namespace

Plan choose_plan(const Matmul& p, const Device& device, bool portable, int64_t scratch_size) {
  if (size_of(p.values_dtype) > 1 && size_of(p.dtype) > 2) return scalar_plan(evened(p), device);
  if (portable || !device.hopper || !rows_aligned(p)) return portable_plan(evened(p), device);
  if (p.ragged.sizes) return ragged_plan(p, device);
  // Scoring the plans takes longer than a small product does, so each thread remembers its answers.
  constexpr size_t kMostRemembered = 4096;
  thread_local std::map<std::array<int64_t, 9>, Plan> remembered;
  const std::array<int64_t, 9> key = {p.matrices,
                                      p.m,
                                      p.k,
                                      p.n,
                                      size_of(p.dtype),
                                      bits_of(p.values_dtype),
                                      p.groups.scales != nullptr,
                                      device.ordinal,
                                      scratch_size};
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  if (remembered.size() == kMostRemembered) remembered.clear();
  return remembered[key] = cheapest(hopper_plans(p, device, scratch_size), p, device, kCostWeights);
}

cudaError_t matmul(const Matmul& p, const Plan& plan, const Device& device, void* scratch,
                   cudaStream_t stream) {
  switch (plan.kernel) {
    case Kernel::kSplitK:
    case Kernel::kPersistent:
      return hopper_kernels(p).run(p, plan, device, scratch, stream);
    case Kernel::kStream:
      return matmul_stream(p, plan, stream);
    case Kernel::kTiled:
      return matmul_tiled(p, plan, stream);
    case Kernel::kScalar:
      return matmul_scalar(p, plan, stream);
    case Kernel::kDecoded:
      return matmul_decoded(p, plan, stream);
  }
  return cudaErrorInvalidValue;
}

}  // namespace jaxsparse::semi
