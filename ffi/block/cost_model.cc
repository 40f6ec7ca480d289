#include "block/cost_model.h"

#include <algorithm>
#include <cmath>

namespace jaxsparse::block {

int stage_bytes(const Matmul& p, const TileShape& tile) {
  return round_up(tile.block_k * tile.tokens * size_of(p.dtype), 1024) +
         tile.block_k * tile.block_k * size_of(p.values_dtype);
}

int count_fitting(const Matmul& p, const TileShape& tile, int stages) {
  const int by_registers = tile.tokens <= 96 ? 4 : tile.tokens <= 160 ? 3 : 2;
  return std::clamp(kSharedPerMultiprocessor / (stages * stage_bytes(p, tile) + kSharedPerBlock), 1,
                    by_registers);
}

Terms cost_terms(const Matmul& p, const Plan& plan, const Device& device) {
  const TileShape& tile = plan.tile;
  const bool persistent = plan.kernel == Kernel::kPersistent, reduces = plan.split_k > 1;
  const int down = ceil_div(p.m, tile.tokens), paired = round_up(down, plan.multicast ? 2 : 1);
  const int strips = tile.features / tile.block_k;
  // The blocks of each multiprocessor, and how many times it starts a new set of them.
  const double mean =
                   count_tiles(p, tile) / down * paired * plan.split_k / count_usable(plan.split_k, device),
               busiest = std::ceil(mean);
  const int fitting = persistent ? 1 : count_fitting(p, tile, plan.stages);
  const double rounds = std::ceil(mean / fitting), turns = std::max(1.0, mean / fitting);
  // A tile loads a slice of x wherever any of its strips has a square.
  const double rows = ceil_div(p.k, tile.block_k), density = std::min(1.0, count_squares(p, tile) / rows);
  const double squares = strips * rows * density / plan.split_k;
  const double steps = rows * (1 - std::pow(1 - density, strips)) / plan.split_k;
  const double spread =
      std::sqrt(rows * density * (1 - density) * strips * p.block_k / tile.block_k) / plan.split_k;
  // Sizes are in units of 64 elements of 16 bits.
  const double x_size = size_of(p.dtype) / 2.0, values_size = size_of(p.values_dtype) / 2.0;
  const double tokens = tile.tokens / 64.0, mean_tokens = p.m / 64.0 / paired,
               most_tokens = std::min(tile.tokens, p.m) / 64.0;
  const double slices = steps * mean_tokens * x_size,
               values = squares * values_size / (plan.multicast ? 2 : 1);
  const double products = (tile.block_k == 64 ? squares : steps) * tokens * x_size,
               results = mean_tokens / plan.split_k;
  // These are microseconds at the full rate of device memory.
  const double rate = device.bytes_per_microsecond / p.matrices;
  const double weights = 2 * values_size * p.walk.blocks * p.block_k * p.width / rate;
  const double inputs = 2 * x_size * p.m * p.k / rate, outputs = 2.0 * p.m * p.n / rate;
  // clang-format off
  return {{
      {mean * products, busiest * products, mean * steps, busiest * steps, turns * steps, rounds * steps, turns * products,
       rounds * products, turns * steps * (values_size < x_size), plan.multicast * mean * steps},
      {mean * slices, mean * values, busiest * slices, busiest * values, mean * results, mean, turns * steps,
       turns * slices, mean * slices * (tile.block_k * x_size < 64), mean * slices * outgrows(p, 8),
       mean * slices * outgrows(p, 16)},
      {weights, inputs, outputs, (down > 1) * weights, (down > 2) * weights,
       mean * slices * outgrows(p, 8), mean * slices * outgrows(p, 16)},
      {1, turns, rounds, mean * results, turns * results, reduces * most_tokens, plan.split_k - 1.0, spread,
       spread * most_tokens * x_size, steps, steps * most_tokens * x_size, 1.0 * plan.multicast}}};
  // clang-format on
}

}  // namespace jaxsparse::block
