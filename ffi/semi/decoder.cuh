// How 2:4 values in shared memory become the sparse operand of tensor cores. This is all that kernels know of
// a value's width and its group's scale.
#pragma once

#include "gemm/decode_4bit.cuh"
#include "gemm/decode_8bit.cuh"
#include "semi/layout.h"

namespace jaxsparse::semi {

// Values of so many Bits, for x of type X. Tensor cores read those of 16 bits where they lie, and need
// nothing but the constants. Narrower ones pass through registers, sixteen features and one chunk at a time.
template <typename X, int Bits, bool Grouped = false>
struct Decoder {
  using T = X;
  static constexpr int kBits = Bits;
  static constexpr bool kInRegisters = Bits < 16, kGrouped = Grouped;
  // A chunk is as deep as 128 bytes of x, and takes two instructions.
  static constexpr int kChunkK = 128 / sizeof(T), kChunkRows = kChunkK / (Bits == 4 ? 4 : 2);
  static_assert(Grouped ? kInRegisters && kChunkK == 2 * kRun : Bits > 4);

  struct Stored {
    static constexpr int kParts = 2 / sizeof(T);

    uint32_t values[kParts][Bits / 2], words[kParts][kParts];

    // value_row(i) is the address of the features' i-th stored row, and word(i, q) reads word i of features
    // 2q and 2q + 1.
    template <typename ValueRow, typename Word>
    DEVICE void load(int lane, ValueRow value_row, Word word) {
      const int q = lane / 4, t = lane % 4;
      if constexpr (sizeof(T) == 2) {
        ptx::load_matrices_transposed(values[0], value_row(lane % kChunkRows));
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

  using Scales = Vector<float, 2>;  // of features 2q and 2q + 1, in lane 4q + t

  // With 16-bit x both instructions read codes[0].
  struct Fragments {
    uint32_t values[2][4], codes[2];

    DEVICE void decode(const Stored& stored, int lane, bool fp8) {
      if constexpr (sizeof(T) == 2) {
        codes[0] = ptx::sanitize_codes(stored.words[0][0]);
        if constexpr (Bits == 4) {
#pragma unroll
          for (int i = 0; i < 2; ++i) widen_nibbles<T>(stored.values[0][i], values[i]);
        } else {
          const auto widen_all = [&](bool fp8) {
#pragma unroll
            for (int i = 0; i < 4; ++i)
              widen<T>(stored.values[0][i], fp8, values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
          };
          fp8 ? widen_all(true) : widen_all(false);
        }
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

    // Multiplies one instruction's values by their scales, in T. The scale of 8-bit values is so far below
    // the weights that float16 would lose its digits, so a power of two moves from the values to it.
    DEVICE void scale(int instruction, const Scales& scales) {
      constexpr float kMoved = std::is_same_v<T, f16> && Bits == 8 ? 128 : 1;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t& pair = values[instruction][i];
        if (kMoved != 1) pair = multiply_pair<T>(pair, 1 / kMoved);
        pair = multiply_pair<T>(pair, scales.at[i % 2] * kMoved);
      }
    }
  };
};

// Calls fn with the decoder of a product whose values have so many bits, and scales by group or none.
template <int Bits, bool Grouped, typename Fn>
auto with_decoder(DType x, Fn fn) {
  const auto typed = [&](auto type) { return fn(Decoder<decltype(type), Bits, Grouped>{}); };
  if constexpr (Bits == 8 && !Grouped) {
    return with_narrow(x, typed);
  } else {
    return with_half(x, typed);
  }
}

}  // namespace jaxsparse::semi
