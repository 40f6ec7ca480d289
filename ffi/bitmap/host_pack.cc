#include "bitmap/host_pack.h"

#include <vector>

#include "bitmap/layout.h"

namespace jaxsparse::bitmap {
namespace {

using host::at;
using host::Strip;

// Without an instruction for it, which the baseline lacks, this is faster than the compiler's call.
int count_bits(uint32_t word) {
  word -= word >> 1 & 0x5555;
  word = (word & 0x3333) + (word >> 2 & 0x3333);
  return ((word + (word >> 4)) & 0x0F0F) * 0x0101 >> 8 & 31;
}

// Calls copy(output, word row, word, to) on every word in the order of storage. It returns the end of what it
// stored, and may write a word's worth past that.
template <typename E, typename Copy>
void in_order(const Strip& words, E* values, Copy copy) {
  E packed[(kStrip + 1) * kWordRows];
  for (int64_t first = 0; first < words.rows; first += kStrip) {
    for (int64_t row = 0; row < words.columns; ++row) {
      E* to = packed;
      for (int64_t output = first; output < least(first + kStrip, words.rows); ++output)
        to = copy(output, row, *at<uint16_t>(words, output, row), to);
      std::memcpy(values, packed, (to - packed) * sizeof(E));
      values += to - packed;
    }
  }
}

template <typename E>
void from_dense(const Strip& from, const Strip& words, E* values) {
  in_order(words, values, [&](int64_t output, int64_t row, uint32_t word, E* to) {
    const E* entries = at<E>(from, output, row * kWordRows);
    E padded[kWordRows];
    if (const int64_t left = from.columns - row * kWordRows; left < kWordRows) {
      std::memcpy(std::memset(padded, 0, sizeof padded), entries, left * sizeof(E));
      entries = padded;
    }
#pragma GCC unroll 16
    for (int b = 0; b < kWordRows; ++b) *to = entries[b], to += word >> b & 1;
    return to;
  });
}

template <typename E>
void from_compact(const Strip& from, const Strip& words, std::vector<int64_t>& starts, E* values) {
  in_order(words, values, [&](int64_t output, int64_t, uint32_t word, E* to) {
    const int count = count_bits(word);
    const E* const entries = at<E>(from, 0, starts[output]);
    if (starts[output] + kWordRows <= from.columns) {
      std::memcpy(to, entries, kWordRows * sizeof(E));
    } else {
      std::memcpy(to, entries, count * sizeof(E));
    }
    starts[output] += count;
    return to + count;
  });
}

}  // namespace

bool pack_values(const Strip& from, bool compact, const Strip& words, const Strip& values) {
  std::vector<int64_t> starts(words.rows + 1);
  for (int64_t output = 0; output < words.rows; ++output) {
    int64_t count = 0;
    for (int64_t row = 0; row < words.columns; ++row) count += count_bits(*at<uint16_t>(words, output, row));
    starts[output + 1] = starts[output] + count;
  }
  const bool fits = compact ? from.rows == 1 && from.columns == values.columns
                            : from.rows == words.rows && ceil_div(from.columns, kWordRows) == words.columns;
  if (!fits || starts.back() != values.columns) return false;
  host::with_elements(values.size, [&](auto bits) {
    auto* const to = static_cast<decltype(bits)*>(values.data);
    compact ? from_compact(from, words, starts, to) : from_dense(from, words, to);
  });
  return true;
}

}  // namespace jaxsparse::bitmap
