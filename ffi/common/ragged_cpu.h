// A ragged product on the CPU, where the sizes can be read at once: a plain product for each group that has
// rows.
#pragma once

#include "common/nan_fill.h"

namespace jaxsparse {

// Calls run(product) on each, as one layer of the leaves.
template <typename Product, typename Run>
void for_each_group(const Product& p, Run run) {
  const int y_size = size_of(p.out.dtype);
  const int64_t start = p.ragged.start ? *p.ragged.start : 0, row_bytes = int64_t{p.n} * y_size;
  int64_t end = start;
  bool valid = start >= 0;
  for (int i = 0; i < p.matrices; ++i) end += p.ragged.sizes[i], valid &= p.ragged.sizes[i] >= 0;
  if (!valid || end > p.m) return fill_nan(p.out.y, y_size, 0, int64_t{p.m} * p.n);
  char* const y = static_cast<char*>(p.out.y);
  std::memset(y, 0, start * row_bytes), std::memset(y + end * row_bytes, 0, (p.m - end) * row_bytes);
  int64_t row = start;
  for (int i = 0; i < p.matrices; row += p.ragged.sizes[i++]) {
    const int32_t stored = p.stored(i);
    Product own = p;
    own.ragged = {}, own.matrices = 1, own.layer = &stored, own.layers = p.stored_matrices();
    own.m = p.ragged.sizes[i], own.x = static_cast<const char*>(p.x) + row * p.k * size_of(p.dtype);
    own.out.y = y + row * row_bytes;
    if (own.out.scale) own.out.scale += int64_t{i} * p.n;
    if (own.out.x_scale) own.out.x_scale += row;
    if (own.m > 0) run(own);
  }
}

}  // namespace jaxsparse
