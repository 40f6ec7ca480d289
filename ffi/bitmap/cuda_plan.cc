// Chooses the kernel and the tile of a bitmap product.
#include <algorithm>

#include "bitmap/cost_model.h"
#include "bitmap/cost_weights.h"

namespace jaxsparse::bitmap {

std::vector<Plan> hopper_plans(const Matmul& p, const Device& device) {
  constexpr int kMostStreamed = 16,
                kMostBlocksEach = 12;  // tokens, and blocks that splitting gives a multiprocessor
  std::vector<Plan> plans;
  const auto add = [&](Plan plan) {
    const int64_t tiles = Grid(p, plan.tile.features, plan.tile.tokens).count();
    const int64_t most = std::min<int64_t>(
        {kMaxCluster, ceil_div(p.k, plan.tile.block_k),
         kMostBlocksEach * device.multiprocessors / tiles / ceil_div(plan.tile.tokens, 32)});
    for (; plan.split_k <= std::max<int64_t>(1, most); ++plan.split_k) plans.push_back(plan);
  };
  // Adds the tiles that hold the tokens with the least to spare, or else the taller ones.
  const auto for_each_tile = [&](const std::vector<TileShape>& tiles, auto fn) {
    const auto enough =
        std::find_if(tiles.begin(), tiles.end() - 1, [&](auto& tile) { return tile.tokens >= p.m; });
    for (const TileShape& tile : tiles) {
      if (tile.tokens <= enough->tokens && tile.tokens >= std::min(enough->tokens, p.m > 256 ? 128 : 64))
        fn(tile);
    }
  };
  const bool tiled = size_of(p.dtype) == 2 && rows_aligned(p);
  if (p.m <= kMostStreamed || !tiled) {
    for_each_tile(stream_tiles(p), [&](const TileShape& tile) {
      for (const bool prefetches : {false, true}) add({Kernel::kStream, tile, 1, 0, prefetches});
    });
  }
  if (tiled) {
    for_each_tile(tiled_tiles(), [&](const TileShape& tile) {
      for (int blocks = 1; blocks <= most_tiled_blocks(tile); ++blocks)
        add({Kernel::kTiled, tile, 1, tiled_stages(p, tile, blocks)});
    });
  }
  return plans;
}

Plan choose_plan(const Matmul& p, const Device& device, bool portable) {
  if (p.ragged.sizes) {
    Matmul even = evened(p);
    even.m = least<int64_t>(p.m, int64_t{even.m} * 3 / 2);  // so that a tile holds most groups whole
    return choose_plan(even, device, portable);
  }
  if (device.hopper && !portable && !p.transposed)
    return cheapest(hopper_plans(p, device), p, device, kCostWeights);
  const std::vector<TileShape>& tiles = portable_tiles(p);
  const int tokens = ceil_div(p.m, ceil_div(p.m, tiles.back().tokens));
  return {Kernel::kPortable,
          *std::find_if(tiles.begin(), tiles.end(), [&](auto& tile) { return tile.tokens >= tokens; })};
}

cudaError_t matmul(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  if (plan.kernel == Kernel::kPortable) return matmul_portable(p, plan, stream);
  return plan.kernel == Kernel::kStream ? matmul_stream(p, plan, stream) : matmul_tiled(p, plan, stream);
}

}  // namespace jaxsparse::bitmap
