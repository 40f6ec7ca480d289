// How the decoding kernel divides its work. The queries of all heads that share a key head are the rows of
// its tiles. The keys are cut into parts, and those that any row may see are dealt out evenly among splits
// (split-KV).
#pragma once

#include "attention/layout.h"

namespace jaxsparse::attention {

struct Decoding : Attention {
  static constexpr int kMostQueries = 16, kWarps = 4;
  static constexpr int kPartEntries = 8192, kMostParts = 16384;  // a block keeps a bit for each part

  int group, mask_heads;
  int row_warps, row_blocks;  // so many warps of a block each have 16 rows, and the others share those
  int parts, splits;
  float *acc, *split_lse;  // [batch, queries, heads, splits, padded_dim], and the same without the last
  int64_t scratch_bytes;

  static bool suits(const Attention& p) {
    return p.queries <= kMostQueries && !p.scoring.seeds.data &&
           p.keys <= kMostParts * (kPartEntries / p.padded_dim());
  }

  // `slots` blocks run at once.
  Decoding(const Attention& job, int slots, void* scratch)
      : Attention(job), group(heads / kv_heads), mask_heads(mask.heads()) {
    pass = Pass::kForward, mask.whole = true;
    row_warps = group * queries <= 16 ? 1 : group * queries <= 32 ? 2 : kWarps;
    row_blocks = ceil_div(group * queries, 16 * row_warps),
    parts = ceil_div(keys, kPartEntries / padded_dim());
    // One wave if that fills the GPU, and else so many that the last one matters little.
    const int64_t each = int64_t{batch} * kv_heads * row_blocks, in_one_wave = slots / each;
    splits =
        least<int64_t>(parts, in_one_wave * each >= 0.85 * slots ? in_one_wave : ceil_div(4 * slots, each));
    splits = std::max(1, splits);
    const int64_t count = int64_t{batch} * queries * heads * splits;
    acc = static_cast<float*>(scratch);
    split_lse = reinterpret_cast<float*>(reinterpret_cast<uintptr_t>(scratch) + 4 * count * padded_dim());
    scratch_bytes = 4 * count * (padded_dim() + 1);
  }

  static int slots_of(int multiprocessors) { return 2 * multiprocessors; }

  int64_t blocks() const { return int64_t{batch} * splits * kv_heads * row_blocks; }
};

}  // namespace jaxsparse::attention
