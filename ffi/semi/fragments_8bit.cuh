// The sparse operand of two tensor-core instructions, loaded from 8-bit 2:4 values in shared memory.
#pragma once

#include "gemm/decode_8bit.cuh"

namespace jaxsparse::semi {

// Sixteen features, as deep as 128 bytes of x, whose type is T. With 16-bit x both instructions read
// codes[0].
template <typename T>
struct Fragments8Bit {
  static constexpr int kBlockK = 128 / sizeof(T);

  uint32_t values[2][4], codes[2];

  // value_row(i) is the address of the features' i-th stored row, and words(i, q) reads word i of features 2q
  // and 2q + 1.
  template <typename ValueRow, typename Words>
  DEVICE void load(bool fp8, ValueRow value_row, Words words) {
    const int lane = threadIdx.x % 32, q = lane / 4, t = lane % 4;
    uint32_t loaded[4];
    if constexpr (sizeof(T) == 2) {
      ptx::load_matrices_transposed(loaded, value_row(lane));
      codes[0] = ptx::sanitize_codes(words(t, q));
      const auto widen_all = [&](bool fp8) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          widen<T>(loaded[i], fp8, values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
      };
      fp8 ? widen_all(true) : widen_all(false);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::load_matrices_transposed(loaded, value_row(32 * i + interleaved_k(lane)));
        const int word = 4 * i + t / 2 * 2;
        codes[i] =
            ptx::sanitize_codes(__byte_perm(words(word, q), words(word + 1, q), t % 2 ? 0x7632 : 0x5410));
        deinterleave(loaded[0], loaded[1], values[i][0], values[i][1]);
        deinterleave(loaded[2], loaded[3], values[i][2], values[i][3]);
      }
    }
  }
};

}  // namespace jaxsparse::semi
