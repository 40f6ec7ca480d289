// The numbers that PTX instructions take: addresses, descriptors and codes.
#pragma once

#include "common/elements.cuh"

namespace jaxsparse::ptx {

// The corner of a box in a stack of row-major matrices.
struct Corner {
  int column, row, matrix;
};

// L2 eviction policies, as createpolicy encodes them.
constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;

// TMA's swizzle of rows of this many bytes: where the byte that would lie at `address` does lie.
DEVICE uint32_t swizzle(uint32_t address, int row_bytes = 128) {
  return address ^ (address >> 3 & (row_bytes - 16));
}

// Describes to wgmma an operand in shared memory made of swizzled rows of 32, 64 or 128 bytes. If rows run
// across k and one is too short, they go on in a panel that lies `panel_bytes` further.
// Adding i moves its start by 16 i bytes.
DEVICE uint64_t operand(uint32_t address, int row_bytes = 128, int panel_bytes = 16) {
  const uint64_t mode = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
  return (address & 0x3FFFF) >> 4 | uint64_t(panel_bytes / 16) << 16 | uint64_t(8 * row_bytes / 16) << 32 |
         mode << 62;
}

// Loads past the edge give zero words, and tensor cores leave a 2:4 code of zero undefined. No valid word is
// below 0x4444, so a maximum repairs those and keeps the rest.
DEVICE uint32_t sanitize_codes(uint32_t two_words) { return __vmaxu2(two_words, 0x44444444); }

}  // namespace jaxsparse::ptx
