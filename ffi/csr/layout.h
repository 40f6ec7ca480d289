// The jobs that the compressed-row kernels take. jaxsparse/_src/csr/pattern.py draws the layout.
//
// Kernels see a matrix as a path of steps: each row's entries, then one step that ends the row, and after the
// last row the padding. So entry e of row r is step e + r. They cut the path into spans of equal length,
// which cost about the same whatever the rows are like. A row that a cut divides is mended in a second pass.
#pragma once

#include "common/types.h"

namespace jaxsparse::csr {

// One matrix's pattern. Every index is clamped as it is read, so none leads a kernel out of its buffers.
struct Rows {
  const int32_t *indptr, *indices;
  int rows, columns, nse;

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

  HOST_DEVICE int64_t spans(int length) const { return ceil_div(int64_t{first.rows} + first.nse, length); }
};

// result[matrices, rows, m] = matrix @ x[matrices, columns, m]
struct Matmul : Job {
  int m;
  const void *x, *values;
  Divisor value_sharers;  // consecutive matrices that have the same values too
  bool relu = false;      // of the sums, before they are rounded

  HOST_DEVICE int64_t values_offset(int matrix) const { return int64_t{matrix / value_sharers} * first.nse; }
};

// result[matrices, planes, nse] = a[matrices, rows, m] @ b[matrices, columns, m].T at the pattern, with zeros
// as padding. Each plane sums a share of the m tokens.
struct Sampled : Job {
  int m, planes;
  const void *a, *b;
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

// What each span of a product leaves for mending: m sums of the first row that ends in it, as many of the row
// that it leaves open, and this.
struct Cut {
  int row;         // the first that ends in the span, or -1
  int first_span;  // of that row
};

template <typename Real>
struct Partials {
  Real* sums;
  Cut* cuts;
  int m;

  HOST_DEVICE Partials(const Matmul& p, int span, void* scratch) : sums(static_cast<Real*>(scratch)), m(p.m) {
    cuts = reinterpret_cast<Cut*>(head(p.matrices * p.spans(span)));
  }

  // Spans are numbered through all matrices.
  HOST_DEVICE Real* head(int64_t span) const { return sums + 2 * span * m; }
  HOST_DEVICE Real* tail(int64_t span) const { return head(span) + m; }
};

HOST_DEVICE int64_t scratch_bytes(const Matmul& p, int span) {
  return p.matrices * p.spans(span) * (2 * int64_t{p.m} * size_of(sum_dtype(p.dtype)) + sizeof(Cut));
}

// A span of a softmax leaves two of these, for the same two rows.
template <typename Real>
struct Piece {
  Real largest, total;  // the total is of exp(value - largest), in a softmax
  int row;              // or -1
};

// Where a piece lies in its row.
struct Placing {
  int first_span, last_span;  // of the row
  int begin, end;             // the entries of the piece

  HOST_DEVICE Placing(const Rows& rows, int row, int span, uint32_t length) {
    const uint32_t first = rows.first_step(row), last = rows.last_step(row), from = span * length;
    const auto entry = [&](uint32_t step) { return (step < first ? first : least(step, last)) - row; };
    first_span = first / length, last_span = last / length, begin = entry(from), end = entry(from + length);
  }

  // The row's piece in one of its spans, among those of the matrix.
  HOST_DEVICE int64_t piece(int span) const { return 2 * int64_t{span} + (span < last_span); }
};

HOST_DEVICE int64_t scratch_bytes(const Softmax& p, int span) {
  return p.matrices * p.spans(span) * 2 * 3 * size_of(sum_dtype(p.dtype));
}

}  // namespace jaxsparse::csr
