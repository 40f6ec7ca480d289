// Transposes rows of a weight [out, in], as files hold it, into columns of the leaves that kernels read.
// Loading calls these routines directly, so that it waits for no compiler. Each fills a tile on the stack and
// then copies out its rows, so memory is used in whole cache lines.
#pragma once

#include <cstring>

#include "common/types.h"

namespace jaxsparse::host {

// Rows of elements that are `size` bytes each, `stride` elements apart.
struct Strip {
  void* data;
  int64_t rows, columns, stride;
  int size;
};

// to[j, i] = from[i, j]
void transpose(const Strip& from, const Strip& to);

constexpr int kRows = 64, kColumns = 128;  // of `from`, in a tile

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

}  // namespace jaxsparse::host
