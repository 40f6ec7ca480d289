// The first step in choosing a GPU kernel for a 2:4 product: whether to run one at all, and on which
// operands. The answer changes the XLA program, so Python asks while it lowers the product. These rules need
// no CUDA, and the CPU module exports them. cuda_plan.cc then chooses the kernel and its tile.
#pragma once

#include <cstdint>

#include "gemm/stream_k_scratch.h"

namespace jaxsparse::semi {

enum class Route {
  kSparse,
  kUnaligned,      // a large matrix whose rows cannot be loaded in whole vectors
  kPadded,         // the same, with so many tokens that padding the operands first pays
  kDense,          // expand the matrix, and run a dense product
  kDenseForDtype,  // the same, because sparse tensor cores do not take the dtype
};

// Vector loads and TMA need rows whose length is a multiple of this many elements.
inline int row_multiple(int element_size) { return element_size == 1 ? 16 : 8; }

inline bool sizes_aligned(int64_t k, int64_t n, int x_size, int values_size) {
  return k % row_multiple(x_size) == 0 && n % row_multiple(values_size) == 0;
}

// Only the Hopper kernels multiply fp8 by fp8. Otherwise x has to be widened first.
inline bool takes_fp8(int64_t k, int64_t n, bool hopper) { return hopper && sizes_aligned(k, n, 1, 1); }

// `faster_dense_cores` says that dense products on this GPU use tensor cores that we have no kernel for.
inline Route choose_route(int64_t m, int64_t k, int64_t n, int x_size, int values_size,
                          bool faster_dense_cores) {
  constexpr int kDenseTokens = 512, kPaddingTokens = 64;
  constexpr int kFloat32Tokens = 32,
                kFloat64Tokens = 4;    // the most at which the scalar kernel beats expanding
  constexpr int64_t kLarge = 1 << 22;  // a smaller matrix takes too little time for its alignment to matter
  if (faster_dense_cores && m >= kDenseTokens) return Route::kDense;
  if (x_size > 2 && m > (x_size == 4 ? kFloat32Tokens : kFloat64Tokens)) return Route::kDenseForDtype;
  if (sizes_aligned(k, n, x_size, values_size) || k * n < kLarge) return Route::kSparse;
  return m >= kPaddingTokens ? Route::kPadded : Route::kUnaligned;
}

// Dividing a tile among blocks costs a trip through memory. So it must save the busiest block this much of k,
// and one part in so many of its work.
constexpr int kLeastSavedK = 640, kMostSharingWaves = 10;

// The scratch memory to give a product on Hopper. It gets none where no plan that divides tiles could be the
// fastest: the split-k kernel serves few tokens and small results, and a large result has too many waves for
// the last to matter.
inline int64_t hopper_scratch_bytes(int64_t matrices, int64_t m, int64_t k, int64_t n, int multiprocessors) {
  constexpr int kFewTokens = 128, kFeatures = 256, kTokens = 192;  // the last two are the largest tile
  const double waves = 1.0 * matrices * m * n / (kFeatures * kTokens) / multiprocessors;
  const bool may_pay = m > kFewTokens && k > kLeastSavedK && waves > 1.0 / 16 && waves < kMostSharingWaves;
  return may_pay ? fixup_bytes(multiprocessors, kFeatures, kTokens) : 0;
}

}  // namespace jaxsparse::semi
