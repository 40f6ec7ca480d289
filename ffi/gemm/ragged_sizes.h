// What Python must know of a ragged product to give it scratch memory. This needs no CUDA.
#pragma once

#include "common/types.h"

namespace jaxsparse {

// Each block that lists tiles keeps two numbers for each group in shared memory.
constexpr int kMostGroups = 4096;

// The most tiles of so many tokens that m rows can take, in any one column of tiles.
inline int64_t most_row_tiles(int64_t m, int64_t groups, int tokens) { return least(m, m / tokens + groups); }

// This suits every tile of 32 features or more that has 8 tokens, or else as many as a group has on average.
inline int64_t ragged_scratch_bytes(int64_t m, int64_t all_groups, int64_t outputs) {
  return sizeof(RowTile) * (most_row_tiles(m, 2 * all_groups, 8) * ceil_div(outputs, 32) + all_groups);
}

}  // namespace jaxsparse
