// Random CSR matrices in device memory, and plain checks of what each kernel makes of them.
#pragma once

#include <algorithm>
#include <cmath>

#include "csr/cuda_kernels.h"
#include "support.cuh"

namespace jaxsparse::csr {

enum class Lengths {
  kEven,
  kPowerLaw,  // and so are the columns' counts
  kOneRow,    // has nearly all entries, and most others are empty
};

struct Shape {
  int matrices, sharers, rows, columns, entries;
  Lengths lengths;
  int padding = 0;
  bool repeats = true;  // of a column in a row
};

struct Pattern {
  Buffer indptr, indices;
  Job job;

  Pattern(const Shape& s, const std::vector<int32_t>& starts, const std::vector<int32_t>& columns)
      : indptr(upload(starts)), indices(upload(columns)) {
    job = {{static_cast<int32_t*>(indptr.get()), static_cast<int32_t*>(indices.get()), s.rows, s.columns,
            s.entries + s.padding},
           s.matrices,
           Divisor(s.sharers)};
  }

  Job in(DType dtype, DType result_dtype, const Buffer& result) const {
    return {job.first, job.matrices, job.sharers, dtype, result_dtype, result.get()};
  }
};

inline Pattern random_pattern(const Shape& s) {
  std::vector<int32_t> indptr, indices;
  uint64_t seed = new_seed();
  const auto draw = [&](int count, bool skewed) {
    const double u = scramble(seed++) * 0x1p-32;
    return skewed ? int64_t(u * u * u * count) * 1000003 % count : int64_t(u * count);
  };
  for (int pattern = 0; pattern < s.matrices / s.sharers; ++pattern) {
    std::vector<int64_t> places(s.entries);
    for (int64_t& place : places) {
      const bool skewed = s.lengths == Lengths::kPowerLaw;
      const bool long_row = s.lengths == Lengths::kOneRow && draw(100, false) > 0;
      place = (long_row ? s.rows / 3 : draw(s.rows, skewed)) << 32 | draw(s.columns, skewed);
    }
    std::sort(places.begin(), places.end());
    if (!s.repeats) places.erase(std::unique(places.begin(), places.end()), places.end());
    for (int64_t row = 0; row <= s.rows; ++row)
      indptr.push_back(std::lower_bound(places.begin(), places.end(), row << 32) - places.begin());
    places.resize(s.entries + s.padding, -7);
    indices.insert(indices.end(), places.begin(), places.end());
  }
  return {s, indptr, indices};
}

// Makes a pattern whose numbers lie anywhere, or else about their ranges.
inline Pattern corrupt_pattern(const Shape& s, bool wild) {
  const int patterns = s.matrices / s.sharers, nse = s.entries + s.padding;
  const auto noise = [&, seed = new_seed()](int count, int range) {
    std::vector<int32_t> numbers(count);
    for (int i = 0; i < count; ++i)
      numbers[i] = wild ? scramble(seed + i) : scramble(seed + i) % (range + 5) - 2;
    return numbers;
  };
  return {s, noise(patterns * (s.rows + 1), nse), noise(patterns * nse, s.columns)};
}

// Padding is junk.
inline Buffer random_values(const Job& p, DType dtype, int sharers = 1) {
  const int nse = p.first.nse;
  const Buffer buffer = allocate(int64_t{p.matrices} / sharers * nse * size_of(dtype));
  for_each(int64_t{p.matrices} / sharers * nse,
           [=, data = buffer.get(), seed = new_seed()] __device__(int64_t i) {
             write_random(data, dtype, i, seed, i % nse >= p.pattern(i / nse * sharers).start(p.first.rows));
           });
  return buffer;
}

// Returns an entry's row, or the row after the last for padding.
DEVICE int row_of(const Rows& rows, int entry) {
  int low = 0, high = rows.rows;
  while (low < high) {
    const int middle = (low + high) / 2;
    rows.start(middle + 1) <= entry ? low = middle + 1 : high = middle;
  }
  return low;
}

DEVICE bool differs(const Exact& exact, const Job& p, int64_t i) {
  return exact.differs({static_cast<char*>(p.result) + i * size_of(p.result_dtype), nullptr, p.result_dtype},
                       {1, 1}, {});
}

inline unsigned wrong_results(const Spmm& p, int64_t stride = 1) {
  return count_wrong(int64_t{p.matrices} * p.first.rows * p.m, stride, [=] __device__(int64_t i) {
    const int matrix = i / p.m / p.first.rows, row = i / p.m % p.first.rows;
    const Rows rows = p.pattern(matrix);
    Exact exact;
    int winner = -1;
    for (int e = rows.start(row); e < rows.start(row + 1); ++e) {
      const int own = p.order ? p.original(matrix, e) : e;
      const int64_t at = (int64_t{matrix} * rows.columns + rows.column(e)) * p.m + i % p.m;
      double term = read(p.values, p.dtype, p.values_offset(matrix) + own) * read(p.x, p.dtype, at);
      if (!p.finds_extremes()) {
        if (!p.winners || p.winners[at] == own) exact.add(term);
        continue;
      }
      if (p.dtype == DType::kF32) term = float(term);
      if (winner < 0 || (p.reduce == Reduce::kMax ? term > exact.sum : term < exact.sum))
        exact.sum = term, winner = e;
    }
    if (p.finds_extremes()) return p.winners[i] != winner || read(p.result, p.dtype, i) != exact.sum;
    if (p.relu) exact.sum = fmax(exact.sum, 0.0);
    return differs(exact, p, i);
  });
}

inline unsigned wrong_results(const Sddmm& p, int64_t stride = 1) {
  return count_wrong(int64_t{p.matrices} * p.first.nse, stride, [=] __device__(int64_t i) {
    const int64_t matrix = i / p.first.nse, entry = i % p.first.nse,
                  first = matrix * p.planes * p.first.nse + entry;
    const Rows rows = p.pattern(matrix);
    const int row = row_of(rows, entry);
    Exact exact;
    for (int t = 0; t < p.m && row < rows.rows; ++t) {
      if (p.winners && p.winners[(matrix * rows.rows + row) * p.m + t] != entry) continue;
      exact.add(read(p.a, p.dtype, (matrix * rows.rows + row) * p.m + t) *
                read(p.b, p.dtype, (matrix * rows.columns + rows.column(entry)) * p.m + t));
    }
    for (int64_t plane = 1; plane < p.planes; ++plane)
      exact.add(-read(p.result, p.result_dtype, first + plane * rows.nse));
    return differs(exact, p, first);
  });
}

// Counts rows, and the padding as one.
inline unsigned wrong_results(const Softmax& p, int64_t stride = 1) {
  return count_wrong(int64_t{p.matrices} * (p.first.rows + 1), stride, [=] __device__(int64_t i) {
    const int matrix = i / (p.first.rows + 1), row = i % (p.first.rows + 1);
    const Rows rows = p.pattern(matrix);
    const int64_t offset = int64_t{matrix} * rows.nse, begin = offset + rows.start(row),
                  end = offset + (row < rows.rows ? rows.start(row + 1) : rows.nse);
    const auto term = [&](int64_t e) {
      return p.totals ? read(p.values, p.dtype, e) : exp(read(p.values, p.dtype, e));
    };
    Exact total;
    for (int64_t e = begin; e < end && row < rows.rows; ++e) total.add(term(e));
    const double tolerance = p.dtype == DType::kBF16  ? 0x1.01p-8
                             : p.dtype == DType::kF16 ? 0x1.01p-11
                                                      : 0x1p-19;
    bool wrong = false;
    for (int64_t e = begin; e < end; ++e) {
      const double expected = total.sum == 0 ? 0 : term(e) / total.sum;
      wrong |= p.totals ? differs(total, p, e)
                        : !(fabs(read(p.result, p.dtype, e) - expected) <=
                            tolerance * expected + (p.dtype == DType::kF16 ? 0x1p-24 : 0));
    }
    return wrong;
  });
}

// Whether `dense` holds `values` and nothing else, or if it was the source, the values that were picked.
inline unsigned wrong_entries(const Conversion& p, bool expanded, int64_t stride = 1) {
  const int64_t size = expanded ? int64_t{p.first.rows} * p.first.columns : p.first.nse;
  return count_wrong(p.matrices * size, stride, [=] __device__(int64_t i) {
    const int64_t matrix = i / size, at = i % size;
    const Rows rows = p.pattern(matrix);
    const int row = expanded ? at / rows.columns : row_of(rows, at);
    Exact exact;
    if (expanded) {
      for (int e = rows.start(row); e < rows.start(row + 1); ++e) {
        if (rows.column(e) == at % rows.columns) exact.add(read(p.source, p.dtype, matrix * rows.nse + e));
      }
    } else if (row < rows.rows) {
      exact.add(read(p.source, p.dtype, (matrix * rows.rows + row) * rows.columns + rows.column(at)));
    }
    return differs(exact, p, i);
  });
}

inline std::string describe(Plan plan) {
  return format("%d lanes x %d", plan.lanes, plan.items_per_thread) +
         (plan.subwarp ? format(" in subwarps of %d", plan.subwarp) : "");
}

}  // namespace jaxsparse::csr
