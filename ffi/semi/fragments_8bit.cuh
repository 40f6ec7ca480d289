// The sparse operand of two tensor-core instructions, loaded from 8-bit 2:4 values in shared memory.
#pragma once

#include "gemm/decode_8bit.cuh"

namespace jaxsparse::semi {

// Sixteen features, as deep as 128 bytes of x, whose type is T. They pass through two forms: as they were
// loaded, and as the tensor cores take them.
template <typename T>
struct Stored8Bit {
  static constexpr int kBlockK = 128 / sizeof(T), kParts = 2 / sizeof(T);

  uint32_t values[kParts][4], words[kParts][kParts];

  // value_row(i) is the address of the features' i-th stored row, and word(i, q) reads word i of features 2q
  // and 2q + 1.
  template <typename ValueRow, typename Word>
  DEVICE void load(int lane, ValueRow value_row, Word word) {
    const int q = lane / 4, t = lane % 4;
    if constexpr (sizeof(T) == 2) {
      ptx::load_matrices_transposed(values[0], value_row(lane));
      words[0][0] = word(t, q);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::load_matrices_transposed(values[i], value_row(32 * i + interleaved_k(lane)));
        words[i][0] = word(4 * i + t / 2 * 2, q), words[i][1] = word(4 * i + t / 2 * 2 + 1, q);
      }
    }
  }
};

// With 16-bit x both instructions read codes[0].
template <typename T>
struct Fragments8Bit {
  uint32_t values[2][4], codes[2];

  DEVICE void decode(const Stored8Bit<T>& stored, int lane, bool fp8) {
    if constexpr (sizeof(T) == 2) {
      codes[0] = ptx::sanitize_codes(stored.words[0][0]);
      const auto widen_all = [&](bool fp8) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          widen<T>(stored.values[0][i], fp8, values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
      };
      fp8 ? widen_all(true) : widen_all(false);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        codes[i] = ptx::sanitize_codes(
            __byte_perm(stored.words[i][0], stored.words[i][1], lane % 2 ? 0x7632 : 0x5410));
        deinterleave(lane, stored.values[i][0], stored.values[i][1], values[i][0], values[i][1]);
        deinterleave(lane, stored.values[i][2], stored.values[i][3], values[i][2], values[i][3]);
      }
    }
  }
};

}  // namespace jaxsparse::semi
