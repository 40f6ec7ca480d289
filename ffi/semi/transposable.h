// Matrices that are 2:4 along both axes: the job that packs one both ways, and the choice of each 4x4 tile's
// entries, which jaxsparse/_src/formats/semi/tiles.py defines. U is uint32_t, or a vector of them that holds
// many tiles.
#pragma once

#include "semi/layout.h"

#ifdef __CUDA_ARCH__
#define JAXSPARSE_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define JAXSPARSE_UNROLL
#else
#define JAXSPARSE_UNROLL _Pragma("GCC unroll 81")
#endif

namespace jaxsparse::semi {

// A stack of matrices [k, n], whose sides are multiples of 16. With `dense`, the job prunes that and writes
// the four other arrays. Without, it reads values, meta and meta_t, and writes values_t.
struct Transposable {
  int matrices, k, n;
  DType dtype;
  const void* dense;
  void *values, *values_t;  // the second packing is that of the transposed matrices
  uint16_t *meta, *meta_t;

  HOST_DEVICE int64_t dense_offset(int matrix) const { return int64_t{matrix} * k * n; }
};

// A float's bits without its sign, of which `Fraction` follow its exponent.
template <int Exponent, int Fraction>
struct Magnitude {
  static constexpr uint32_t kInfinity = ((1u << Exponent) - 1) << Fraction;

  // Those of a float64 are the first 32, made odd if any other is set.
  template <typename Bits>
  HOST_DEVICE static uint32_t of(Bits bits) {
    if constexpr (sizeof(Bits) == 8) {
      return uint32_t(bits >> 31) | (bits << 33 != 0);
    } else {
      return bits & ((1u << (Exponent + Fraction)) - 1);
    }
  }

  // Turns a tile's magnitudes into whole numbers up to 2^21.
  template <typename U>
  HOST_DEVICE static void to_keys(U (&tile)[16]) {
    const U one = U{} + 1;
    U top = one << Fraction;
    JAXSPARSE_UNROLL
    for (int i = 0; i < 16; ++i) top = tile[i] > top ? tile[i] : top;
    JAXSPARSE_UNROLL
    for (int i = 0; i < 16; ++i) {
      const U size = tile[i], exponent = size >> Fraction > 0 ? size >> Fraction : one;
      const U mantissa = (size - ((exponent - 1) << Fraction)) << (23 - Fraction);
      const U below = (top >> Fraction) - exponent, shift = below < 21 ? below + 3 : one * 24;
      const U rank = size > kInfinity ? one << 21 : size == kInfinity ? one << 17 : size > 0 ? one : U{};
      tile[i] = top < kInfinity ? (mantissa + (one << shift) - 1) >> shift : rank;
    }
  }
};

using MagnitudeF32 = Magnitude<8, 23>;
using MagnitudeF64 = Magnitude<11, 21>;

// The code of each of the 6 pairs of positions, in rising order.
HOST_DEVICE constexpr int pair_code(int pair) { return 0xED9C84 >> 4 * pair & 15; }

// A digit in base 3 for each position, which is 1 if the pair holds it.
HOST_DEVICE constexpr int pair_digits(int pair) {
  const int code = pair_code(pair);
  return (0x1B090301 >> 8 * (code & 3) & 255) + (0x1B090301 >> 8 * (code >> 2) & 255);
}

// A tag names a pattern by the pairs of its first three rows, and is highest for the first pattern.
constexpr uint32_t kTags = 6 * 6 * 6;

// The tag of the pattern with the largest sum. Two rows that put so many entries in each column need another
// two that put the rest, so the best of each half is found first. Tags ride below the sums, and settle ties.
template <typename U>
HOST_DEVICE U best_tag(const U (&keys)[16]) {
  U pairs[4][6], halves[2][81] = {}, best = {};
  JAXSPARSE_UNROLL
  for (int i = 0; i < 24; ++i) {
    const int row = i / 6, pair = i % 6, code = pair_code(pair);
    const uint32_t tag = (5 - pair) * (row == 0 ? 36 : row == 1 ? 6 : row == 2);
    pairs[row][pair] = (keys[4 * row + (code & 3)] + keys[4 * row + (code >> 2)]) * kTags + tag;
  }
  JAXSPARSE_UNROLL
  for (int i = 0; i < 72; ++i) {
    const int half = i / 36, first = i / 6 % 6, second = i % 6;
    const U sum = pairs[2 * half][first] + pairs[2 * half + 1][second];
    U& held = halves[half][pair_digits(first) + pair_digits(second)];
    held = sum > held ? sum : held;
  }
  JAXSPARSE_UNROLL
  for (int counts = 0; counts < 81; ++counts) {
    if (counts % 3 + counts / 3 % 3 + counts / 9 % 3 + counts / 27 != 4) continue;
    const U sum = halves[0][counts] + halves[1][80 - counts];
    best = sum > best ? sum : best;
  }
  return best % kTags;
}

// The codes of each tag. Byte i holds the code of the tile's column i, and above it that of row i.
struct TileCodes {
  uint32_t at[kTags] = {};

  constexpr TileCodes() {
    for (int i = 0; i < 6 * int(kTags); ++i) {
      const int pairs[] = {i / 216, i / 36 % 6, i / 6 % 6, i % 6};
      uint32_t codes = 0, counts[4] = {};
      for (int entry = 0; entry < 8; ++entry) {
        const int row = entry / 2, column = pair_code(pairs[row]) >> entry % 2 * 2 & 3;
        codes |=
            uint32_t(column) << (8 * row + 4 + entry % 2 * 2) | row << (8 * column + 2 * counts[column]++);
      }
      if (counts[0] == 2 && counts[1] == 2 && counts[2] == 2) at[kTags - 1 - i / 6] = codes;
    }
  }
};

}  // namespace jaxsparse::semi
