// 16 x 16 squares of a dense operand, from shared memory into the fragments of mma and wgmma.
// at(row, byte) is an address within the square, whose rows run along the depth or across it.
#pragma once

#include "common/bytes.cuh"

namespace jaxsparse::block {

struct Pitched {
  uint32_t corner;
  int pitch;

  DEVICE uint32_t operator()(int row, int byte) const { return corner + row * pitch + byte; }
};

// Of 16-bit elements. The result serves as the first operand; registers j and j + 2 serve as the second, for
// its j-th eight.
template <typename At>
DEVICE void load_square(uint32_t (&to)[4], At at, bool along_depth) {
  const unsigned lane = threadIdx.x % 32;
  if (along_depth) return ptx::load_matrices(to, at(lane % 16, lane / 16 * 16));
  ptx::load_matrices_transposed(to, at(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16));
}

// Of 8-bit values, with their features paired as bytes.cuh has them.
template <typename At>
DEVICE void load_byte_square(uint32_t& even, uint32_t& odd, At at, bool along_depth) {
  const unsigned lane = threadIdx.x % 32;
  const int q = lane / 4, t = lane % 4;
  if (along_depth) {
    even = ptx::load_shared<uint32_t>(at(2 * q, 4 * t)),
    odd = ptx::load_shared<uint32_t>(at(2 * q + 1, 4 * t));
  } else {
    uint32_t words[2];
    ptx::load_matrices_transposed(words, at(interleaved_depth(lane % 16), 0));
    deinterleave(words[0], words[1], even, odd);
  }
}

// The same, widened to T.
template <typename T, typename At>
DEVICE void load_widened_square(uint32_t (&to)[4], At at, bool along_depth, bool fp8) {
  const unsigned lane = threadIdx.x % 32;
  const int q = lane / 4, t = lane % 4;
  uint32_t words[2];
  if (along_depth) {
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
// the wgmma instructions that span their depth. `Widened` values have 8 bits where T has 16.
template <typename T, int Side, bool Widened>
DEVICE void load_features(uint32_t (&a)[Side * sizeof(T) / 32][4], uint32_t values, int feature,
                          bool depth_last, bool fp8) {
  constexpr int kSize = Widened ? 1 : sizeof(T), kPitch = Side * kSize;
  const auto load = [&](bool depth_last, bool fp8) {
#pragma unroll
    for (int i = 0; i < Side / 16; ++i) {
      const auto at = [&](int row, int byte) {
        return depth_last
                   ? values + (ptx::swizzle((feature + row) * kPitch + byte, kPitch) ^ 16 * i * kSize)
                   : values + ptx::swizzle(row * kPitch + feature * kSize + byte, kPitch) + 16 * i * kPitch;
      };
      if constexpr (Widened) {
        load_widened_square<T>(a[i], at, depth_last, fp8);
      } else if constexpr (sizeof(T) == 2) {
        load_square(a[i], at, depth_last);
      } else {
        load_byte_square(a[i / 2][i % 2 * 2], a[i / 2][i % 2 * 2 + 1], at, depth_last);
      }
    }
  };
  if (Widened && fp8) return depth_last ? load(true, true) : load(false, true);
  depth_last ? load(true, false) : load(false, false);
}

}  // namespace jaxsparse::block
