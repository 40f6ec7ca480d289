// Sums, products and rows of concrete matrices, whose sizes XLA would have to compile for. Each row of an
// operand has indices that never fall. Those of a sum or a product rise, and it keeps the zeros that
// cancelling leaves.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "csr/layout.h"

namespace jaxsparse::csr {

constexpr int kAhead = 8;  // how soon rows are prefetched

template <typename V>
struct Lists : Rows {
  const V* values;
};

template <typename V>
struct NewLists {
  V* values;
  int32_t *indices, *indptr;
};

// The result has room for the entries of both. Which of the two comes next cannot be predicted, so it is no
// branch.
template <typename V>
void add_lists(const Lists<V> a, const Lists<V> b, const NewLists<V> sum) {
  int64_t count = sum.indptr[0] = 0;
  for (int row = 0; row < a.rows; ++row) {
    int64_t i = a.indptr[row], j = b.indptr[row], last = INT64_MIN;
    const int64_t a_end = a.indptr[row + 1], b_end = b.indptr[row + 1];
    const auto put = [&](int32_t column, V value) {
      if (__builtin_expect(column == last, 0)) return void(sum.values[count - 1] += value);
      sum.indices[count] = last = column, sum.values[count++] = value;
    };
    while (i < a_end && j < b_end) {
      const int32_t left = a.indices[i], right = b.indices[j];
      const V values[] = {a.values[i], b.values[j]};
      const bool second = right < left;
      put(least(left, right), values[second]);
      i += !second, j += second;
    }
    const bool first = i < a_end;
    const Lists<V>& rest = *std::array{&b, &a}[first];
    for (int64_t k = first ? i : j, end = first ? a_end : b_end; k < end; ++k)
      put(rest.indices[k], rest.values[k]);
    sum.indptr[row + 1] = count;
  }
}

// Calls fn(entry of a, entry of b) on each term of a row of a @ b.
template <typename Fn, typename... V>
void for_each_term(const Rows a, const Rows b, int row, Fn fn, const V*... also_read) {
  for (int i = a.indptr[row], a_end = a.indptr[row + 1]; i < a_end; ++i) {
    __builtin_prefetch(b.indptr + a.column(i + least(2 * kAhead, a.nse - 1 - i)));
    const int soon = b.indptr[a.column(i + least(kAhead, a.nse - 1 - i))];
    for (const int j : {soon, soon + least(15, b.nse - soon)})
      __builtin_prefetch(b.indices + j), (__builtin_prefetch(also_read + j), ...);
    for (int j = b.indptr[a.column(i)], b_end = b.indptr[a.column(i) + 1]; j < b_end; ++j) fn(i, j);
  }
}

// Writes the indptr of a @ b. Returns false as soon as it is plain that int32 cannot count its entries.
inline bool count_product(const Rows& a, const Rows& b, int32_t* indptr) {
  std::vector<int32_t> distinct(b.rows), seen_in(b.columns, -1);
  for (int row = 0; row < b.rows; ++row) {
    for (int j = b.indptr[row]; j < b.indptr[row + 1]; ++j)
      distinct[row] += j == b.indptr[row] || b.indices[j] != b.indices[j - 1];
  }
  // A row has at least the entries of the longest row that it picks.
  const auto fewest = [&](int row) {
    int longest = 0;
    for (int i = a.indptr[row]; i < a.indptr[row + 1]; ++i)
      longest = std::max(longest, distinct[a.column(i)]);
    return longest;
  };
  int64_t count = indptr[0] = 0, ahead = 0;
  for (int row = 0; row < a.rows; ++row) ahead += indptr[row + 1] = fewest(row);
  for (int row = 0; row < a.rows && count + ahead <= INT32_MAX; ++row) {
    for_each_term(a, b, row, [&](int, int j) {
      int32_t& seen = seen_in[b.column(j)];
      count += seen != row, seen = row;
    });
    ahead -= indptr[row + 1], indptr[row + 1] = count;
  }
  return count + ahead <= INT32_MAX;
}

// A set of columns that lists them in order, in about the time that it took to fill.
class ColumnSet {
 public:
  explicit ColumnSet(int columns)
      : bits_(columns / 64 + 1), words_(columns / 4096 + 1), stretches_(words_.size() + 1) {}

  void insert(uint32_t column) {
    stretches_[used_] = column / 4096, used_ += !words_[column / 4096];  // a branch could not be predicted
    bits_[column / 64] |= uint64_t{1} << column % 64,
        words_[column / 4096] |= uint64_t{1} << column / 64 % 64;
  }

  template <typename Fn>
  void drain(Fn fn) {
    const auto drain_stretch = [&](uint32_t stretch) {
      drain(words_, stretch, [&](uint32_t word) { drain(bits_, word, fn); });
    };
    if (8 * used_ >= words_.size()) {  // visiting them all is then quicker than sorting
      for (uint32_t stretch = 0; stretch < words_.size(); ++stretch) drain_stretch(stretch);
    } else {
      std::sort(stretches_.begin(), stretches_.begin() + used_);
      std::for_each_n(stretches_.begin(), used_, drain_stretch);
    }
    used_ = 0;
  }

 private:
  template <typename Fn>
  static void drain(std::vector<uint64_t>& words, uint32_t i, Fn fn) {
    for (uint64_t left = std::exchange(words[i], 0); left; left &= left - 1)
      fn(64 * i + __builtin_ctzll(left));
  }

  std::vector<uint64_t> bits_, words_;  // the second has a bit for each word of the first that is not zero
  std::vector<uint32_t> stretches_;     // the words of the second that are not zero
  size_t used_ = 0;                     // how many of those there are
};

// Fills in these rows of a product that has been counted, by Gustavson's method.
template <typename V>
void multiply_lists(const Lists<V>& a, const Lists<V>& b, const NewLists<V>& product, int first, int last) {
  std::vector<V> sums(b.columns);
  ColumnSet columns(b.columns);
  for (int row = first; row < last; ++row) {
    for_each_term(
        a, b, row,
        [&](int i, int j) { sums[b.column(j)] += a.values[i] * b.values[j], columns.insert(b.column(j)); },
        b.values);
    int entry = product.indptr[row];
    columns.drain([&, end = product.indptr[row + 1]](int column) {
      if (entry < end)
        product.indices[entry] = column, product.values[entry++] = std::exchange(sums[column], V{});
    });
  }
}

// Copies the rows that `picked` names. The result's indptr is there already.
template <typename V>
void copy_rows(const Lists<V>& from, const int32_t* picked, int count, const NewLists<V>& to) {
  constexpr int kShort = 8;  // a row up to this length takes one copy of a fixed size, and so no branch
  for (int row = 0; row < count; ++row) {
    const auto start = [&](int i) { return from.indptr[least<uint32_t>(picked[i], from.rows - 1)]; };
    const int source = start(row), target = to.indptr[row],
              soon = start(row + least(kAhead, count - 1 - row));
    __builtin_prefetch(from.indices + soon), __builtin_prefetch(from.values + soon);
    const auto copy = [&](size_t length) {
      std::memcpy(to.indices + target, from.indices + source, 4 * length);
      std::memcpy(to.values + target, from.values + source, sizeof(V) * length);
    };
    const int length = to.indptr[row + 1] - target;
    length <= kShort&& least(from.nse - source, to.indptr[count] - target) >= kShort
        ? copy(kShort)
        : copy(least(length, from.nse - source));
  }
}

}  // namespace jaxsparse::csr
