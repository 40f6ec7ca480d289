// Both routines fill a tile on the stack and then copy out its rows, so memory is used in whole cache lines.
#include "host/turn.h"

#include <cstring>

#include "common/types.h"

namespace jaxsparse::host {
namespace {

constexpr int kRows = 64, kColumns = 128;  // of `from`, in a tile

// By which of a group's four elements are nonzero: its code, which fills up with the first zeros, or else 0.
constexpr uint8_t kCodes[16] = {4, 4, 4, 4, 8, 8, 9, 0, 12, 12, 13, 0, 14, 0, 0, 0};

template <typename Fn>
auto with_elements(int size, Fn fn) {
  return size == 1 ? fn(uint8_t{}) : with_bits(size, fn);
}

template <typename E>
E* at(const Strip& strip, int64_t row, int64_t column) {
  return static_cast<E*>(strip.data) + row * strip.stride + column;
}

template <typename E>
void flush(const E (*tile)[kRows], int count, int width, const Strip& to, int64_t row, int64_t column) {
  for (int i = 0; i < count; ++i) std::memcpy(at<E>(to, row + i, column), tile[i], width * sizeof(E));
}

// Calls fn(top, left, height, width) until it returns false.
template <typename Fn>
bool for_each_tile(const Strip& from, Fn fn) {
  for (int64_t top = 0; top < from.rows; top += kRows) {
    for (int64_t left = 0; left < from.columns; left += kColumns) {
      if (!fn(top, left, least<int64_t>(kRows, from.rows - top),
              least<int64_t>(kColumns, from.columns - left)))
        return false;
    }
  }
  return true;
}

}  // namespace

void turn(const Strip& from, const Strip& to) {
  with_elements(from.size, [&](auto bits) {
    using E = decltype(bits);
    for_each_tile(from, [&](int64_t top, int64_t left, int height, int width) {
      E tile[kColumns][kRows];
      for (int i = 0; i < height; ++i) {
        const E* const row = at<E>(from, top + i, left);
        for (int j = 0; j < width; ++j) tile[j][i] = row[j];
      }
      flush(tile, width, height, to, left, top);
      return true;
    });
  });
}

int64_t turn_and_pack(const Strip& from, uint64_t magnitude, const Strip& values, const Strip& meta) {
  return with_elements(from.size, [&](auto bits) -> int64_t {
    using E = decltype(bits);
    int64_t nonzeros = 0;
    const bool fits = for_each_tile(from, [&](int64_t top, int64_t left, int height, int width) {
      E kept[kColumns / 2][kRows], row[kColumns] = {};
      uint16_t words[kColumns / 16][kRows];
      uint8_t flags[kColumns];
      const int count = ceil_div(width, 16);
      int found = 0;
      bool overfull = false;
      for (int i = 0; i < height; ++i) {
        std::memcpy(row, at<E>(from, top + i, left), width * sizeof(E));
        for (int j = 0; j < kColumns; ++j) found += flags[j] = (row[j] & E(magnitude)) != 0;
        for (int w = 0; w < count; ++w) {
          unsigned word = 0;
          for (int g = 4 * w; g < 4 * w + 4; ++g) {
            uint32_t four;
            std::memcpy(&four, flags + 4 * g, 4);
            const unsigned code = kCodes[four * 0x10204080u >> 28];  // gathers the lowest bit of each byte
            overfull |= code == 0, word |= code << g % 4 * 4;
            kept[2 * g][i] = row[4 * g + code % 4], kept[2 * g + 1][i] = row[4 * g + code / 4];
          }
          words[w][i] = word;
        }
      }
      if (overfull) return false;
      flush(kept, 8 * count, height, values, left / 2, top);
      flush(words, count, height, meta, left / 16, top);
      nonzeros += found;
      return true;
    });
    return fits ? nonzeros : -1;
  });
}

}  // namespace jaxsparse::host
