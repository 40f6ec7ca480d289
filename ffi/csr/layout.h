// The jobs that the CSR kernels take: SpMM (SpMV for one token), SDDMM, softmax and conversion.
// jaxsparse/_src/formats/csr/pattern.py draws the layout.
//
// The kernels balance their load by merge-path. They see a matrix as a path of steps: each row's entries,
// then one step that ends the row, and after the last row the padding. So entry e of row r is step e + r.
// They divide the path into tiles of equal length, which cost about the same whatever the rows are like. A
// second pass, the fixup, completes each row that lies in more than one tile.
#pragma once

#include "common/types.h"

namespace jaxsparse::csr {

// One matrix's pattern. Every index is clamped as it is read, so none leads a kernel out of its buffers.
struct Rows {
  const int32_t *indptr, *indices;
  int rows, columns, nse;

  HOST_DEVICE bool broken() const { return has_broken_ends(indptr, rows, nse); }
  HOST_DEVICE uint32_t start(int row) const { return least<uint32_t>(indptr[row], nse); }
  HOST_DEVICE int clamped(int32_t index) const { return least<uint32_t>(index, columns - 1); }
  HOST_DEVICE int column(int entry) const { return clamped(indices[entry]); }
  HOST_DEVICE uint32_t first_step(int row) const { return start(row) + row; }
  HOST_DEVICE uint32_t last_step(int row) const { return start(row + 1) + row; }
};

// A stack of matrices. No size is zero.
struct Job {
  Rows first;
  int matrices;
  Divisor sharers;  // consecutive matrices that have one pattern
  DType dtype;      // of the operands. A result has this or the dtype of its sums.
  DType result_dtype;
  void* result;

  HOST_DEVICE Rows pattern(int matrix) const {
    const int64_t i = matrix / sharers;
    return {first.indptr + i * (first.rows + 1), first.indices + i * first.nse, first.rows, first.columns,
            first.nse};
  }

  HOST_DEVICE int64_t path_tiles(int length) const {
    return ceil_div(int64_t{first.rows} + first.nse, length);
  }
};

// What an SpMM makes of the terms of a row. All but the first take float32 or float64, and give the same.
enum class Reduce {
  kSum,
  // These also write the entry that won each result, or -1 for an empty row, whose results are zero. NaN
  // beats every number, and the first of equals wins.
  kMax,
  kMin,
  kWinners,  // their gradient: a sum through the transpose, in which x counts only for the entry that won it
};

// result[matrices, rows, m] = matrix @ x[matrices, columns, m]
struct Spmm : Job {
  int m;
  const void *x, *values;
  Divisor value_sharers;  // consecutive matrices that have the same values too
  bool relu = false;      // of the sums, before they are rounded
  Reduce reduce = Reduce::kSum;
  int32_t* winners = nullptr;  // like the result, or for kWinners like x
  const int32_t* order =
      nullptr;  // for kWinners, the place of each entry in `values`, shaped like the indices

  HOST_DEVICE bool finds_extremes() const { return reduce == Reduce::kMax || reduce == Reduce::kMin; }
  HOST_DEVICE int original(int matrix, int entry) const {
    return least<uint32_t>(order[int64_t{matrix / sharers} * first.nse + entry], first.nse - 1);
  }
  HOST_DEVICE int64_t values_offset(int matrix) const { return int64_t{matrix / value_sharers} * first.nse; }
};

// result[matrices, planes, nse] = a[matrices, rows, m] @ b[matrices, columns, m].T at the pattern, with zeros
// as padding. Each plane sums a share of the m tokens.
struct Sddmm : Job {
  int m, planes;
  const void *a, *b;
  // With these, which are shaped like a, an element of a counts only for the entry that won it. They need
  // float32 or float64.
  const int32_t* winners = nullptr;
};

// result[matrices, nse] is the softmax of each row of values, or gives each entry the total of its row.
// Padding becomes zero, and so does the softmax of a row that is all -inf. Reads no indices.
struct Softmax : Job {
  bool totals;
  const void* values;
};

// From values[matrices, nse] to result[matrices, rows, columns], adding up repeated entries, or the other
// way.
struct Conversion : Job {
  const void* source;
};

// Each tile of an SpMM leaves three things for the fixup: m partial sums of the first row that ends in it, as
// many of the row that it leaves open, and this record.
struct CarryOut {
  int row;              // the first that ends in the tile, or -1
  int first_path_tile;  // of that row
};

template <typename Real>
struct Partials {
  Real* acc;
  CarryOut* carry_outs;
  int m;

  HOST_DEVICE Partials(const Spmm& p, int path_tile, void* scratch)
      : acc(static_cast<Real*>(scratch)), m(p.m) {
    carry_outs = reinterpret_cast<CarryOut*>(head(p.matrices * p.path_tiles(path_tile)));
  }

  // Tiles are numbered through all matrices.
  HOST_DEVICE Real* head(int64_t path_tile) const { return acc + 2 * path_tile * m; }
  HOST_DEVICE Real* tail(int64_t path_tile) const { return head(path_tile) + m; }
};

HOST_DEVICE int64_t scratch_bytes(const Spmm& p, int path_tile) {
  return p.matrices * p.path_tiles(path_tile) *
         (2 * int64_t{p.m} * (1 + p.finds_extremes()) * size_of(acc_dtype(p.dtype)) + sizeof(CarryOut));
}

// A split is the part of a row that lies in one tile. Each tile of a softmax leaves two, for the first row
// that ends in it and for the row that it leaves open.
template <typename Real>
struct Split {
  Real largest, total;  // the total is of exp(value - largest), in a softmax
  int row;              // or -1
};

// Where a split lies in its row.
struct Placing {
  int first_path_tile, last_path_tile;  // of the row
  int begin, end;                       // the entries of the split

  HOST_DEVICE Placing(const Rows& rows, int row, int path_tile, uint32_t length) {
    const uint32_t first = rows.first_step(row), last = rows.last_step(row), from = path_tile * length;
    const auto entry = [&](uint32_t step) { return (step < first ? first : least(step, last)) - row; };
    first_path_tile = first / length, last_path_tile = last / length, begin = entry(from),
    end = entry(from + length);
  }

  // Returns the number of the row's split in one of its tiles, among the splits of the matrix.
  HOST_DEVICE int64_t split(int path_tile) const {
    return 2 * int64_t{path_tile} + (path_tile < last_path_tile);
  }
};

HOST_DEVICE int64_t scratch_bytes(const Softmax& p, int path_tile) {
  return p.matrices * p.path_tiles(path_tile) * 2 * 3 * size_of(acc_dtype(p.dtype));
}

}  // namespace jaxsparse::csr
