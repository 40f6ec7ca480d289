#include "bitmap/cost_model.h"

namespace jaxsparse::bitmap {

Terms cost_terms(const Matmul& p, const Plan& plan, const Device& device) {
  const TileShape& tile = plan.tile;
  const int per_step = tile.features * tile.block_k / kTileEntries, down = ceil_div(p.m, tile.tokens);
  const int streaming = most_stream_blocks(per_step, size_of(p.values_dtype));
  const int fitting = plan.kernel == Kernel::kStream
                          ? (plan.split_k > 1 ? std::min(streaming, kMostClustered) : streaming)
                          : 1 + (plan.stages <= tiled_stages(p, tile, 2)) * (most_tiled_blocks(tile) - 1);
  // A cluster needs room for all its blocks in one group of multiprocessors, so one cluster more can mean one
  // block more on each of those, or one round more.
  const auto resident = [&](int each) -> double {
    if (plan.split_k == 1) return each * device.multiprocessors;
    return std::max(1, device.shared_clusters[each][plan.split_k]);
  };
  const double clusters = Grid(p, tile.features, tile.tokens).count();
  const double turns = std::max(1.0, clusters / resident(fitting)), rounds = std::ceil(turns);
  int in_last_round = 1;
  while (in_last_round < fitting && resident(in_last_round) < clusters - (rounds - 1) * resident(fitting))
    ++in_last_round;
  // The blocks of each multiprocessor.
  const double mean = clusters * plan.split_k / device.multiprocessors,
               busiest = (rounds - 1) * fitting + in_last_round;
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
       std::ceil(clusters / resident(1)) * tiles},
      {rounds * steps, turns * steps, rounds * steps * !ahead, turns * steps * !ahead, rounds * steps * tokens,
       turns * steps * tokens},
      {weights, dense, (down > 1) * weights, weights * !ahead, weights * ahead, weights * busiest / mean,
       mean * tiles * live / strips},
      {1, rounds, turns, 1.0 * reduces, plan.split_k - 1.0, reduces * live * strips, rounds * results, busiest * results,
       rounds * per_step, busiest * per_step, rounds * tokens * per_step}}};
  // clang-format on
}

}  // namespace jaxsparse::bitmap
