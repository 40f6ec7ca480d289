// Which kernel runs a product, and how. The constants are fitted to the output of benchmarks/time_plans.cu
// on an H100 and an H200, over twelve weight shapes and 1 to 4096 tokens.
#include <algorithm>
#include <cmath>

#include "semi/cuda_kernels.h"

namespace jaxsparse::semi {
namespace {

int64_t count_tiles(const Matmul& p, const TileShape& tile, int pair = 1) {
  return int64_t{p.matrices} * ceil_div(p.m, tile.tokens) * round_up(ceil_div(p.n, tile.features), pair);
}

// The blocks that the busiest multiprocessor runs, together or one after the other.
int64_t waves(int64_t blocks, int cluster, const Device& device) {
  return ceil_div(blocks, device.clusters[cluster] * cluster);
}

// Microseconds, less what all plans pay alike.
double estimate(const Matmul& p, const Plan& plan, const Device& device) {
  const bool persistent = plan.kernel == Kernel::kPersistent;
  const int features = plan.tile.features, tokens = plan.tile.tokens, pair = plan.paired ? 2 : 1;
  const int64_t blocks = count_tiles(p, plan.tile, pair) * plan.split;
  const double busiest = waves(blocks, plan.split * pair, device),
               mean = double(blocks) / device.multiprocessors;
  const double chunks = 2 * ceil_div(ceil_div(p.k, 128), plan.split);  // of 64 along k, in one block

  // Three limits. Sparse wgmma is bound by the bytes through shared memory, and an idle multiprocessor leaves
  // power for the others; a multiprocessor takes in only so much; and so does device memory give out.
  const double weights = 72 * features, loaded = weights + 128 * tokens,
               read = features / 64 * (4096 + 128 * tokens);
  const double chunk = persistent ? 3.70e-6 * (loaded + read) : 3.49e-6 * (loaded + read) + 0.032;
  const double multiplying = (0.74 * busiest + 0.26 * mean) * chunks * chunk;
  const double feeding = busiest * chunks * (8.2e-6 * weights + 2.7e-6 * loaded);
  const double streaming = 0.884 * p.matrices * (1.125 * p.k * p.n + 2.0 * p.m * p.k + 2.0 * p.m * p.n) /
                           device.bytes_per_microsecond;
  const auto fourth = [](double t) { return t * t * t * t; };
  const double loop = std::sqrt(std::sqrt(fourth(multiplying) + fourth(feeding) + fourth(streaming)));

  const double per_result = persistent ? 26e-6 : plan.split == 1 ? 107e-6 : 244e-6;
  return loop + busiest * features * std::min(tokens, p.m) * per_result +
         (persistent ? 1.06 : 0.074 * (plan.split - 1));
}

// Enough to cover memory's latency, and no more: a deeper queue of loads makes memory slower.
int split_stages(const Matmul& p, const TileShape& tile, int64_t blocks, int64_t resident) {
  constexpr double kBytesInFlight = 6.2e6;
  constexpr int kFewest = 3, kMost = 8, kPerMultiprocessor = kHopperShared + 1024, kPerBlock = 1024 + 256;
  const int weights = tile.depth * tile.features * 9 / 8,
            stage = round_up(weights + 2 * tile.depth * tile.tokens, 1024);
  const int64_t fit = (kPerMultiprocessor / resident - kPerBlock) / stage;
  const int64_t wanted = std::lround(kBytesInFlight * ceil_div(p.m, tile.tokens) / blocks / weights);
  return std::clamp<int64_t>(std::min(wanted, fit), kFewest, kMost);
}

// The largest tile that is not mostly empty and still occupies the GPU, if there is one.
const TileShape* largest_useful(const Matmul& p, const Device& device, const std::vector<TileShape>& tiles) {
  const auto found = std::find_if(tiles.rbegin(), tiles.rend(), [&](const TileShape& tile) {
    return (tile.tokens / 2 < p.m || tile.tokens == 8) &&
           count_tiles(p, tile) >= 0.8 * device.multiprocessors;
  });
  return found == tiles.rend() ? nullptr : &*found;
}

// For the kernels whose warps split k: few enough that all blocks run at once, 16 warps to a multiprocessor.
Plan split_among_warps(Kernel kernel, const TileShape& tile, const Matmul& p, const Device& device) {
  const int64_t resident = ceil_div(count_tiles(p, tile), device.multiprocessors);
  return {kernel, tile, std::min(resident == 1 ? 16 : resident == 2 ? 8 : 4, ceil_div(p.k, tile.depth))};
}

Plan portable_plan(const Matmul& p, const Device& device) {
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

}  // namespace

std::vector<Plan> hopper_plans(const Matmul& p, const Device& device) {
  std::vector<Plan> plans;
  for (const TileShape& tile : split_tiles()) {
    const bool too_tall = tile.tokens / 2 >= p.m && tile.tokens > 8;
    if (too_tall || tile.tokens < std::min(p.m, 64) || tile.tokens * 8 < p.m) continue;
    for (const int split : {1, 2, 3, 4, 6, 8}) {
      if (split > 1 && (split * tile.depth > p.k || device.clusters[split] == 0)) break;
      const int64_t blocks = count_tiles(p, tile) * split, resident = waves(blocks, split, device);
      if (split == 1 || resident <= 3)
        plans.push_back({Kernel::kSplit, tile, split, split_stages(p, tile, blocks, resident)});
    }
  }
  for (const TileShape& tile : persistent_tiles()) {
    if (p.m < 96 || tile.tokens / 2 >= p.m) continue;
    // Pairs wait for each other, which costs a short run more than it saves, unless x does not stay in L2.
    const int64_t alone = waves(count_tiles(p, tile), 1, device);
    const bool paired = p.n > tile.features && device.clusters[2] > 0 &&
                        (alone > 2 || (alone == 2 && 2.0 * p.m * p.k > 20e6));
    plans.push_back({Kernel::kPersistent, tile, 1, 0, paired});
  }
  return plans;
}

Plan choose_plan(const Matmul& p, const Device& device, bool portable) {
  if (size_of(p.values_dtype) == 1) return choose_byte_plan(p, device, portable);
  if (size_of(p.dtype) > 2) return scalar_plan(p, device);
  if (portable || !device.hopper || !rows_aligned(p)) return portable_plan(p, device);
  const std::vector<Plan> plans = hopper_plans(p, device);
  return *std::min_element(plans.begin(), plans.end(), [&](const Plan& a, const Plan& b) {
    return estimate(p, a, device) < estimate(p, b, device);
  });
}

cudaError_t matmul(const Matmul& p, const Plan& plan, const Device& device, cudaStream_t stream) {
  switch (plan.kernel) {
    case Kernel::kSplit:
      return matmul_split(p, plan, stream);
    case Kernel::kPersistent:
      return matmul_persistent(p, plan, device, stream);
    case Kernel::kStream:
      return matmul_stream(p, plan, stream);
    case Kernel::kTiled:
      return matmul_tiled(p, plan, stream);
    case Kernel::kScalar:
      return matmul_scalar(p, plan, stream);
    case Kernel::kByteSplit:
      return matmul_byte_split(p, plan, stream);
    case Kernel::kBytePersistent:
      return matmul_byte_persistent(p, plan, device, stream);
    case Kernel::kByteTiled:
      return matmul_byte_tiled(p, plan, stream);
  }
  return cudaErrorInvalidValue;
}

}  // namespace jaxsparse::semi
