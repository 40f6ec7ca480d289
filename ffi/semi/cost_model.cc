#include "semi/cost_model.h"

#include <algorithm>
#include <cmath>

namespace jaxsparse::semi {

int cost_class(const Matmul& p, const Plan& plan) {
  const int operands = p.values_dtype == DType::kI4   ? 3
                       : size_of(p.values_dtype) == 2 ? 0
                       : size_of(p.dtype) == 2        ? 1
                                                      : 2;
  return 3 * operands + (plan.kernel == Kernel::kPersistent) + (plan.tail_split != 1);
}

int64_t count_blocks(const Matmul& p, const Plan& plan) {
  const int across = round_up(ceil_div(p.n, plan.tile.features), plan.multicast ? 2 : 1);
  return int64_t{p.matrices} * ceil_div(p.m, plan.tile.tokens) * across * plan.split_k;
}

int64_t count_waves(const Matmul& p, const Plan& plan, const Device& device) {
  const int cluster = plan.multicast ? 2 : plan.split_k;
  return ceil_div(count_blocks(p, plan), device.clusters[cluster] * cluster);
}

int stage_bytes(const Matmul& p, const TileShape& tile) {
  // Of each input, a stage has half a value, a bit of meta, and for groups a bit of a run's scale.
  const int weight_bits = bits_of(p.values_dtype) / 2 + 1 + (p.groups.scales != nullptr);
  return round_up(
      inputs_per_stage(p, tile) * (tile.features * weight_bits / 8 + tile.tokens * size_of(p.dtype)), 1024);
}

Terms cost_terms(const Matmul& p, const Plan& plan, const Device& device) {
  const int block_k = inputs_per_stage(p, plan.tile), down = ceil_div(p.m, plan.tile.tokens);
  const bool persistent = plan.kernel == Kernel::kPersistent, shares_tiles = plan.tail_split != 1;
  const Schedule schedule = shares_tiles ? persistent_schedule(p, plan, device) : Schedule();
  const double busiest = shares_tiles ? schedule.waves() : count_waves(p, plan, device),
               mean = double(count_blocks(p, plan)) / device.multiprocessors;
  // A multiprocessor runs as many blocks at once as fit, and they hide each other's waits.
  const int fitting = kSharedPerMultiprocessor / (plan.stages * stage_bytes(p, plan.tile) + kSharedPerBlock);
  const double rounds =
      persistent ? busiest : std::ceil(busiest / std::clamp(fitting, 1, plan.tile.features > 64 ? 2 : 4));
  // Sizes are in units of 64, which keeps the terms within a few powers of ten of each other.
  const double steps = ceil_div(ceil_div(p.k, block_k), plan.split_k), k = steps * block_k / 64;
  const double features = plan.tile.features / 64.0, tokens = plan.tile.tokens / 64.0;
  const double most_tokens = std::min(plan.tile.tokens, p.m) / 64.0,
               mean_tokens = p.m / 64.0 / down;  // that exist
  const double share = plan.multicast ? 0.5 : 1, results = std::ceil(busiest) * features * most_tokens;
  // These are microseconds at the full rate of device memory.
  const double weights = p.matrices * bytes_per_entry(p) * p.k * p.n / device.bytes_per_microsecond;
  const double inputs = 1.0 * p.matrices * p.m * p.k * size_of(p.dtype) / device.bytes_per_microsecond;
  const double outputs = 2.0 * p.matrices * p.m * p.n / device.bytes_per_microsecond;
  const bool reduces = plan.split_k > 1, clustered = reduces || plan.multicast, rereads = down > 1;
  // clang-format off
  Terms terms = {{
      {busiest * k * features * tokens, mean * k * features * tokens, busiest * k * features, busiest * k * tokens,
       busiest * steps, rounds * steps, rounds * k * tokens, plan.multicast * busiest * steps},
      {busiest * k * features, busiest * k * most_tokens * share, mean * k * features, mean * k * mean_tokens * share,
       rounds * steps, persistent ? 0 : rounds * steps / plan.stages, busiest * k * most_tokens,
       reduces * busiest * k * most_tokens},
      {weights, inputs, outputs, rereads * weights, weights / features, !plan.multicast * inputs,
       clustered * rereads * weights},
      {1, busiest, rounds, !reduces * results, reduces * results, plan.split_k - 1.0, clustered * rereads * weights,
       clustered * (down > 2) * steps, reduces * (down > 2) * k * features, reduces * (down > 2) * weights,
       reduces * (busiest > 1) * k, reduces * results * (plan.split_k > 2)}}};
  // clang-format on
  if (shares_tiles) {
    const double blocks = schedule.partials() * (plan.multicast ? 2 : 1), chain = schedule.most_partials();
    const double partials =
        blocks * fixup_bytes(1, plan.tile.features, plan.tile.tokens) / device.bytes_per_microsecond;
    // Teams that are out of step each read the weights for themselves.
    const double waves = std::ceil(busiest), reread = (1.0 * down / schedule.partner_distance() - 1) / waves;
    const double area = features * tokens, streamed = (plan.tail_split == kStreamK) * partials;
    // Tiles that are cut at different places read all of their tokens' x at once, which may outgrow L2.
    const double apart = !schedule.cuts_alike() * std::min(busiest, 2.0) * k * tokens * share;
    terms[kLimits] = {1,
                      waves,
                      results,
                      chain,
                      chain * area,
                      partials,
                      streamed,
                      reread * weights,
                      apart * outgrows(p, 8),
                      apart * outgrows(p, 16),
                      apart * outgrows(p, 32),
                      !schedule.cuts_alike() * weights};
  }
  return terms;
}

}  // namespace jaxsparse::semi
