// The first step in choosing a GPU kernel for a bitmap product: whether to decode on chip, or to expand the
// matrix and run a dense product. The answer changes the XLA program, so Python asks while it lowers the
// product. These rules need no CUDA, and the CPU module exports them.
#pragma once

#include <cstdint>

namespace jaxsparse::bitmap {

// TMA needs rows of x and of the bits that are multiples of 16 bytes.
inline bool sizes_aligned(int64_t k, int64_t n) { return k % 8 == 0 && n % 8 == 0; }

// Returns the most tokens at which decoding on chip is the faster way.
inline int most_decoded_tokens(int64_t k, int64_t n, int x_size, bool transposed, bool hopper) {
  if (x_size == 4) return transposed ? 0 : 16;
  if (transposed) return 64;
  return hopper && sizes_aligned(k, n) ? 1024 : 64;
}

}  // namespace jaxsparse::bitmap
