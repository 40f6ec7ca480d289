// Groups of rows, and the answers to the products of a ragged stack.
#pragma once

#include <numeric>

#include "bitmap_case.cuh"
#include "semi_case.cuh"

namespace jaxsparse {

// The groups of a product of `m` rows, and what it needs on the device. With `layers`, they read a larger
// stack.
struct Grouping {
  std::vector<int32_t> sizes;
  int m, start = 0;
  std::vector<int32_t> layers;
  Buffer on_device = upload(sizes), first = upload({start}), stored = upload(places());

  int groups() const { return sizes.size(); }
  int stack() const {
    return layers.empty() ? groups() : *std::max_element(layers.begin(), layers.end()) + 1;
  }
  int64_t end() const { return std::accumulate(sizes.begin(), sizes.end(), int64_t{start}); }
  bool valid() const {
    return start >= 0 && end() <= m && *std::min_element(sizes.begin(), sizes.end()) >= 0;
  }

  std::vector<int32_t> places() const {
    std::vector<int32_t> own(sizes.size());
    std::iota(own.begin(), own.end(), 0);
    return layers.empty() ? own : layers;
  }

  // Makes a product ragged, and returns its scratch.
  template <typename Product>
  Buffer apply_to(Product& p) const {
    const int64_t bytes = ragged_scratch_bytes(m, groups(), std::max(p.k, p.n));
    const Buffer scratch = allocate(bytes);
    p.ragged = {static_cast<int32_t*>(on_device.get()), start ? static_cast<int32_t*>(first.get()) : nullptr,
                groups(), scratch.get(), bytes};
    if (!layers.empty()) p.layer = static_cast<int32_t*>(stored.get()), p.layers = stack();
    return scratch;
  }

  // Fills the rows that no group has with NaN.
  void spoil_spare_rows(const void* data, int64_t row_bytes) const {
    if (!valid()) return;
    char* const rows = const_cast<char*>(static_cast<const char*>(data));
    MUST(cudaMemset(rows, 0xFF, start * row_bytes));
    MUST(cudaMemset(rows + end() * row_bytes, 0xFF, (m - end()) * row_bytes));
  }

  // Counts the faults in the rows that no group has. Those must be zero, or all rows NaN if the sizes are not
  // valid.
  unsigned wrong_spare_rows(Output out, int outputs) const {
    const int64_t count = int64_t{m} * outputs;
    if (!valid())
      return count_misplaced_nans(out.y, out.dtype, count, [] __device__(int64_t) { return true; });
    return count_wrong(count, 1, [=, start = start, end = end()] __device__(int64_t i) -> bool {
      return (i / outputs < start || i / outputs >= end) && read(out.y, out.dtype, i) != 0;
    });
  }

  // Adds wrong(product) to those, for the plain product of each group.
  template <typename Product, typename Wrong>
  unsigned wrong_rows(const Product& p, int inputs, int outputs, Wrong wrong) const {
    const Output out = p.out;
    unsigned count = wrong_spare_rows(out, outputs);
    if (!valid()) return count;
    for (int64_t i = 0, row = start; i < groups(); row += sizes[i++]) {
      Product own = p;
      own.ragged = {}, own.matrices = 1, own.m = sizes[i];
      own.layer = static_cast<int32_t*>(stored.get()) + i, own.layers = stack();
      own.x = static_cast<const char*>(p.x) + row * inputs * size_of(p.dtype);
      own.out.y = static_cast<char*>(out.y) + row * outputs * size_of(out.dtype);
      if (out.scale) own.out.scale += i * outputs;
      if (out.x_scale) own.out.x_scale += row;
      if (own.m > 0) count += wrong(own);
    }
    return count;
  }
};

namespace semi {

// For one group's y[m, k] = x[m, n] @ w.T, among every stride-th result.
inline unsigned wrong_transposed(const Matmul& p, int64_t stride = 1) {
  return count_wrong(int64_t{p.m} * p.k, stride, [=] __device__(int64_t i) -> bool {
    const TileCoord at = {0, int(i / p.k), int(i % p.k)};
    Exact exact;
    for (int j = at.feature / 4 * 2; j < at.feature / 4 * 2 + 2; ++j) {
      for (int64_t column = 0; column < p.n; ++column) {
        if (position(p.meta[p.meta_offset(p.stored(0)) + j / 8 * p.n + column], j % 8) == at.feature % 4)
          exact.add(read(p.x, p.dtype, int64_t{at.token} * p.n + column) *
                    weight_at(p, p.stored(0), j, column));
      }
    }
    return exact.differs(p.out, {p.m, p.k}, at);
  });
}

// For the values, in y, of each group's x.T @ b.
inline unsigned wrong_sampled(const Matmul& p, const void* b, const Grouping& grouping, int64_t stride = 1) {
  return count_wrong(
      p.values_offset(p.matrices), stride,
      [=, valid = grouping.valid(), start = grouping.start] __device__(int64_t i) -> bool {
        const int rows = 8 * p.words();
        const TileCoord at = {int(i / p.n / rows), int(i / p.n % rows), int(i % p.n)};
        const double result = read(p.out.y, p.out.dtype, i);
        if (at.token >= p.live_rows()) return valid && result != 0;
        if (!valid) return result == result;
        const int input =
            at.token / 2 * 4 +
            position(p.meta[p.meta_offset(at.matrix) + at.token / 8 * p.n + at.feature], at.token % 8);
        int64_t row = start;
        for (int group = 0; group < at.matrix; ++group) row += p.ragged.sizes[group];
        Exact exact;
        for (int left = p.ragged.sizes[at.matrix]; left > 0; --left, ++row)
          exact.add(read(p.x, p.dtype, row * p.k + input) * read(b, p.dtype, row * p.n + at.feature));
        return exact.differs(p.out, {rows, p.n}, at);
      });
}

}  // namespace semi
}  // namespace jaxsparse
