#include "bitmap/cost_model.h"

namespace jaxsparse::bitmap {

Terms cost_terms(const Matmul& p, const Plan& plan, const Device& device) {
  const TileShape& tile = plan.tile;
  const int per_step = tile.features * tile.block_k / kTileEntries, down = ceil_div(p.m, tile.tokens);
  constexpr int kMostClustered = 8;  // blocks on a multiprocessor, however small they are
  const int streaming = most_stream_blocks(per_step, size_of(p.values_dtype));
  const int fitting = plan.kernel == Kernel::kStream
                          ? (plan.split_k > 1 ? std::min(streaming, kMostClustered) : streaming)
                          : 1 + (plan.stages <= tiled_stages(p, tile, 2)) * (most_tiled_blocks(tile) - 1);
  // The blocks of each multiprocessor. Clusters of blocks that share one leave fewer multiprocessors idle.
  const double blocks = double(Grid(p, tile.features, tile.tokens).count()) * plan.split_k;
  const int usable = count_usable(plan.split_k, device), near_all = plan.split_k > 2 ? 4 : 0;
  const double mean = blocks / (fitting > 1 ? device.multiprocessors - near_all : usable),
               busiest = std::ceil(mean);
  const double rounds = std::ceil(mean / fitting), turns = std::max(1.0, mean / fitting);
  // Sizes are in steps, in tiles of the matrix, and in units of 64 tokens.
  const double steps = ceil_div(ceil_div(p.k, tile.block_k), plan.split_k), tiles = steps * per_step;
  const double tokens = tile.tokens / 64.0, live = std::min(tile.tokens, p.m) / 64.0,
               strips = tile.features / kStrip;
  const double density = std::min(1.0, p.nse / (1.0 * p.k * p.n)), results = live * strips / plan.split_k;
  const bool reduces = plan.split_k > 1, ahead = plan.prefetches;
  // These are microseconds at the full rate of device memory.
  const double rate = device.bytes_per_microsecond / p.matrices;
  const double weights = (density * size_of(p.values_dtype) + 0.125) * p.k * p.n / rate;
  const double dense = 1.0 * p.m * (p.k + p.n) * size_of(p.dtype) / rate;
  // clang-format off
  return {{
      {mean * tiles, busiest * tiles, mean * tiles * tokens, busiest * tiles * tokens, busiest * tiles * live / strips,
       busiest * tiles * (size_of(p.values_dtype) == 1), busiest * tiles * density, busiest * tiles * ahead,
       std::ceil(blocks / usable) * tiles},
      {rounds * steps, turns * steps, rounds * steps * !ahead, turns * steps * !ahead, rounds * steps * tokens,
       turns * steps * tokens},
      {weights, dense, (down > 1) * weights, weights * !ahead, weights * ahead, weights * busiest / mean,
       mean * tiles * live / strips},
      {1, rounds, turns, 1.0 * reduces, plan.split_k - 1.0, reduces * live * strips, rounds * results, busiest * results,
       rounds * per_step, busiest * per_step, rounds * tokens * per_step}}};
  // clang-format on
}

}  // namespace jaxsparse::bitmap
