// The scratch memory through which stream_k_fixup.cuh passes partial sums. Python needs its size without
// CUDA.
#pragma once

#include <cstdint>

namespace jaxsparse {

constexpr int kFixupWarps = 12;  // the most warps of a block that hold sums

// Each block has room for a tile of 32-bit sums, and a flag for each of those warps.
constexpr int64_t fixup_bytes(int64_t blocks, int features, int tokens) {
  return blocks * 4 * (features * tokens + kFixupWarps);
}

}  // namespace jaxsparse
