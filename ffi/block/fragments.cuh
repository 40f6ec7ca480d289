// 16 x 16 squares of a dense operand, from shared memory into the fragments of mma and wgmma.
// at(row, byte) is an address within the square, whose rows run along k or across it.
#pragma once

#include "gemm/decode_8bit.cuh"

namespace jaxsparse::block {

struct Pitched {
  uint32_t corner;
  int pitch;

  DEVICE uint32_t operator()(int row, int byte) const { return corner + row * pitch + byte; }
};

// Loads a square of 16-bit elements. The result serves as the first operand; registers j and j + 2 serve as
// the second, for its j-th eight.
template <typename At>
DEVICE void load_square(uint32_t (&to)[4], At at, bool k_major) {
  const unsigned lane = threadIdx.x % 32;
  if (k_major) return ptx::load_matrices(to, at(lane % 16, lane / 16 * 16));
  ptx::load_matrices_transposed(to, at(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16));
}

// Loads a square of 8-bit values, with their features interleaved as gemm/decode_8bit.cuh describes.
template <typename At>
DEVICE void load_square_8bit(uint32_t& even, uint32_t& odd, At at, bool k_major) {
  const unsigned lane = threadIdx.x % 32;
  const int q = lane / 4, t = lane % 4;
  if (k_major) {
    even = ptx::load_shared<uint32_t>(at(2 * q, 4 * t)),
    odd = ptx::load_shared<uint32_t>(at(2 * q + 1, 4 * t));
  } else {
    uint32_t words[2];
    ptx::load_matrices_transposed(words, at(interleaved_k(lane % 16), 0));
    deinterleave(lane, words[0], words[1], even, odd);
  }
}

// Loads a square of 8-bit values, and widens them to T.
template <typename T, typename At>
DEVICE void load_widened_square(uint32_t (&to)[4], At at, bool k_major, bool fp8) {
  const unsigned lane = threadIdx.x % 32;
  const int q = lane / 4, t = lane % 4;
  uint32_t words[2];
  if (k_major) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      words[i] = __byte_perm(ptx::load_shared<uint16_t>(at(2 * q, 8 * i + 2 * t)),
                             ptx::load_shared<uint16_t>(at(2 * q + 1, 8 * i + 2 * t)), 0x5140);
  } else {
    ptx::load_matrices_transposed(words, at(lane % 16, 0));
  }
  widen<T>(words[0], fp8, to[0], to[1]);
  widen<T>(words[1], fp8, to[2], to[3]);
}

// A warp's 16 features, from `feature` on, of Side x Side values as TMA swizzles them: the first operands of
// the wgmma instructions that cover their k. `Widened` values have 8 bits where T has 16.
template <typename T, int Side, bool Widened>
DEVICE void load_features(uint32_t (&a)[Side * sizeof(T) / 32][4], uint32_t values, int feature, bool k_last,
                          bool fp8) {
  constexpr int kSize = Widened ? 1 : sizeof(T), kPitch = Side * kSize;
  const auto load = [&](bool k_last, bool fp8) {
#pragma unroll
    for (int i = 0; i < Side / 16; ++i) {
      const auto at = [&](int row, int byte) {
        return k_last
                   ? values + (ptx::swizzle((feature + row) * kPitch + byte, kPitch) ^ 16 * i * kSize)
                   : values + ptx::swizzle(row * kPitch + feature * kSize + byte, kPitch) + 16 * i * kPitch;
      };
      if constexpr (Widened) {
        load_widened_square<T>(a[i], at, k_last, fp8);
      } else if constexpr (sizeof(T) == 2) {
        load_square(a[i], at, k_last);
      } else {
        load_square_8bit(a[i / 2][i % 2 * 2], a[i / 2][i % 2 * 2 + 1], at, k_last);
      }
    }
  };
  if (Widened && fp8) return k_last ? load(true, true) : load(false, true);
  k_last ? load(true, false) : load(false, false);
}

}  // namespace jaxsparse::block
