// The first step in choosing a GPU kernel for a block product: which operands it should get. The answer
// changes the XLA program, so Python asks while it lowers the product. These rules need no CUDA, and the CPU
// module exports them. cuda_plan.cc then chooses the kernel and its tile.
#pragma once

#include "common/types.h"

namespace jaxsparse::block {

// The persistent kernel's tiles have this many features, and it keeps their order in scratch memory.
constexpr int kGroupFeatures = 128;

inline int64_t cuda_scratch_bytes(int64_t matrices, int64_t n) {
  return 4 * (1 + matrices * (1 + ceil_div(n, kGroupFeatures)));
}

inline bool suits_tensor_cores(int height, int width, int element_size) {
  return element_size <= 2 && height % 16 == 0 && width % 16 == 0;
}

// Whether a Hopper kernel takes these blocks of a [k, n] matrix, in any dtype and on either side.
inline bool suits_hopper(int height, int width, int64_t k, int64_t n) {
  return height % 32 == 0 && width % 32 == 0 && k % 16 == 0 && n % 16 == 0;
}

// Whether the tokens of such a product should stay last, for the one Hopper kernel that takes them so.
inline bool keeps_tokens_last(int64_t m, int element_size) {
  return element_size == 2 && m >= 512 && m % 8 == 0;
}

}  // namespace jaxsparse::block
