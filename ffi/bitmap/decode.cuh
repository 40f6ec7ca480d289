// A bitmap's values on their way from shared memory into tensor-core fragments.
//
// A scan over a tile's words finds where the values of each one start. A warp then decodes a patch of 16
// columns of the tile at a time. A register of a fragment holds two neighbouring rows of one column. Let its
// middle be the address that follows the values of all bits up to the first of those rows. Then the first
// row's value lies just before the middle, and the second's at it. A lane loads both, whatever the bits say,
// and the bits choose which of them it keeps. So decoding has no branch, and takes as many instructions for
// any pattern. A warp's loads fall into the values of 8 neighbouring words, which at 50% zeros fill about one
// row of banks.
//
// Addresses come from the bits alone, so they stay inside a slot whatever the offsets hold.
#pragma once

#include "bitmap/layout.h"
#include "gemm/decode_8bit.cuh"

namespace jaxsparse::bitmap {

// A slot of shared memory has room for the values of full tiles. They are copied from the 16-byte boundary
// before the first, to kLead bytes into the slot, and the decoder reads one element past each end.
constexpr int kLead = 16;
constexpr int slot_bytes(int tiles, int element_size) {
  return kLead + tiles * kTileEntries * element_size + 32;
}

// The offsets at both ends of some tiles of a strip, as loaded and not yet looked at.
struct Ends {
  int first = 0, last = 0;

  Ends() = default;

  // Tiles past an edge of the matrix are empty.
  DEVICE Ends(const Shape& p, const int32_t* offsets, int strip, int tile, int tiles) {
    if (strip >= p.strips() || tile >= p.strip_tiles()) return;
    offsets += strip * p.strip_tiles();
    first = __ldg(offsets + tile), last = __ldg(offsets + min(tile + tiles, p.strip_tiles()));
  }
};

// Where the values of those tiles lie among those of all matrices.
template <int Size>
struct Source {
  int64_t start;  // in bytes, and a multiple of 16
  int skew;       // the bytes from there to the first value
  int count;      // of values, or -1 if the offsets cannot be right

  Source() = default;

  DEVICE Source(const Shape& p, int matrix, Ends ends, int tiles) {
    const Span span = p.span(ends.first, ends.last, tiles * kTileEntries);
    const int64_t first = (p.values_offset(matrix) + span.first) * Size;
    start = first & ~int64_t{15}, skew = first & 15, count = span.count;
  }

  DEVICE int bytes() const { return count > 0 ? skew + count * Size : 0; }
};

// A warp's scan over a tile. Each lane passes the words of two neighbouring columns, a word row at a time.
struct TileScan {
  // For each of the lane's columns: its two words, and how many values precede each, with the upper word row
  // in the low half.
  uint32_t words[2], starts[2];
  int count;  // of the tile's bits

  DEVICE TileScan(uint32_t upper, uint32_t lower) {
    const uint32_t own = __popc(upper) + (__popc(lower) << 16);
    uint32_t through = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      through = ptx::add_from_lane_below(through, distance);
    const uint32_t totals = __shfl_sync(~0u, through, 31);
    words[0] = __byte_perm(upper, lower, 0x5410), words[1] = __byte_perm(upper, lower, 0x7632);
    starts[0] = through - own + (totals << 16);
    starts[1] = starts[0] + __popc(upper & 0xFFFF) + (__popc(lower & 0xFFFF) << 16);
    count = ptx::dot_halves(totals, 0x0101, 0);
  }
};

// One lane's part of a patch whose values have Size bytes. Lane 4q + t has columns q and q + 8, and of each
// word the bits 2t, 2t + 1, 2t + 8 and 2t + 9, as `mma` lays out its first operand. So register j of the
// fragment of a word row is in column j % 2 of the lane's two, and in byte j / 2 of that word.
template <int Size>
class Patch {
  using Element = std::conditional_t<Size == 1, uint8_t, std::conditional_t<Size == 2, uint16_t, uint32_t>>;

 public:
  // Returns the bits, among a column's two words, that lie before the middle of a register of lane 4q + t.
  DEVICE static uint32_t before_middle(int row, int j, int t) {
    return ((2u << (j / 2 * 8 + 2 * t)) - 1) << 16 * row;
  }

  // Takes the words of the lane's two columns. middle(row, j) gives the middle of register j of a word row.
  template <typename Middle>
  DEVICE void load(uint32_t words, uint32_t more_words, Middle middle) {
    words_[0] = words, words_[1] = more_words;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t at = middle(i / 4, i % 4);
      first_[i] = ptx::load_shared<Element>(at - Size), second_[i] = ptx::load_shared<Element>(at);
    }
  }

  // Gives the fragments of both word rows in T. 8-bit values are widened exactly. `shift` is 6 - 2t.
  template <typename T>
  DEVICE void fragments(uint32_t (&a)[2][4], bool fp8, int shift) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // The lane's bits go to the tops of bytes, and each becomes a byte of a selector. That picks a loaded
      // value where the bit is set, and otherwise the sign of the second's top byte, which is zero.
      const uint32_t seconds = words_[i % 2] << shift, firsts = 2 * seconds;
      const uint32_t signs = ptx::permute(firsts, seconds, i / 4 ? 0xFBEA : 0xD9C8);
      const uint32_t selectors = ptx::and_xor(signs, ~0x54105410, ~0u);
      uint32_t& pair = a[i / 4][i % 4];
      pair = ptx::permute(first_[i], second_[i], selectors >> i % 4 / 2 * 16);
      if constexpr (Size == 1) {
        uint32_t unused;
        widen<T>(pair, fp8, pair, unused);
      }
    }
  }

  // Returns the two floats that register j of a word row stands for.
  DEVICE Vector<float, 2> floats(int row, int j) const {
    const uint32_t bits = words_[j % 2] >> (16 * row + j / 2 * 8 + threadIdx.x % 4 * 2);
    return {{bits & 1 ? bit_cast<float>(first_[4 * row + j]) : 0.0f,
             bits & 2 ? bit_cast<float>(second_[4 * row + j]) : 0.0f}};
  }

 private:
  uint32_t words_[2], first_[8], second_[8];
};

// Calls fn(tile, a value of x's 16-bit type, the values' size as a constant).
template <typename Tile, typename Fn>
cudaError_t with_half_types(const Matmul& p, Tile tile, Fn fn) {
  return with_half(p.dtype, [&](auto type) {
    return size_of(p.values_dtype) == 1 ? fn(tile, type, std::integral_constant<int, 1>())
                                        : fn(tile, type, std::integral_constant<int, 2>());
  });
}

}  // namespace jaxsparse::bitmap
