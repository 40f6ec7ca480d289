// A tile as CPU kernels read it. It has internal linkage, since each instruction set compiles its own.
#pragma once

#include <cstring>

#include "bitmap/layout.h"

namespace jaxsparse::bitmap {
namespace {

// Reads the tiles of one matrix, and checks each against its offsets.
template <typename E>
class TileReader {
 public:
  // Kernels may load this many values from any word's first.
  static constexpr int kReach = kWordRows;

  uint16_t words[2][kStrip];  // zero past the edges, and in a tile that is not sound
  const E* values[2];         // of each word row

  TileReader(const Shape& p, const void* all_values, int matrix)
      : p_(p),
        all_(static_cast<const E*>(all_values) + p.values_offset(matrix)),
        bits_(p.bits_of(matrix)),
        offsets_(p.offsets_of(matrix)),
        broken_(p.is_broken(matrix)) {}

  // Reads the words, and returns where the values lie. Their count is -1 if the tile is not sound.
  Span locate(int strip, int tile) {
    const int columns = least(kStrip, p_.n - strip * kStrip);
    int counts[2] = {};
    for (int i = 0; i < 2; ++i) {
      const uint16_t* from = bits_ + int64_t{2 * tile + i} * p_.n + strip * kStrip;
      if (columns == kStrip && 2 * tile + i < p_.words()) {
        std::memcpy(words[i], from, sizeof words[i]);
      } else {
        for (int c = 0; c < kStrip; ++c) words[i][c] = c < columns && 2 * tile + i < p_.words() ? from[c] : 0;
      }
      for (int c = 0; c < kStrip; c += 4) {
        uint64_t four;
        std::memcpy(&four, &words[i][c], sizeof four);
        counts[i] += __builtin_popcountll(four);
      }
    }
    const int32_t* ends = offsets_ + strip * p_.strip_tiles() + tile;
    const Span span = p_.span(ends[0], ends[1], kTileEntries);
    if (!broken_ && span.count == counts[0] + counts[1]) return upper_ = counts[0], span;
    std::memset(words, 0, sizeof words);
    return upper_ = 0, Span{0, -1};
  }

  // Returns whether the tile is sound.
  bool read(int strip, int tile) {
    const Span span = locate(strip, tile);
    const int count = span.count < 0 ? 0 : span.count;
    values[0] = all_ + span.first;
    if (span.first + count > p_.nse - kReach) {
      std::memcpy(spare_, values[0], count * sizeof(E));
      std::memset(spare_ + count, 0, kReach * sizeof(E));
      values[0] = spare_;
    }
    values[1] = values[0] + upper_;
    return span.count >= 0;
  }

  // The rows of a strip's bits are short and far apart, so the hardware would not foresee them.
  void prefetch(int strip, int tile) const {
    for (int i = 0; i < 4 && 2 * tile + i / 2 < p_.words() && strip < p_.strips(); ++i)
      __builtin_prefetch(bits_ + int64_t{2 * tile + i / 2} * p_.n + strip * kStrip + i % 2 * 32);
  }

 private:
  const Shape& p_;
  const E* const all_;
  const uint16_t* const bits_;
  const int32_t* const offsets_;
  const bool broken_;
  int upper_;
  E spare_[kTileEntries + kReach];  // for the tiles at the end of the values
};

}  // namespace
}  // namespace jaxsparse::bitmap
