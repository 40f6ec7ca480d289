// The jobs that the block kernels take. jaxsparse/_src/formats/block/pattern.py draws the layout.
#pragma once

#include "common/types.h"

namespace jaxsparse::block {

// The blocks of a stack of matrices, listed line by line: a line is a block row or a block column.
// Every index is clamped as it is read, so no pattern leads a kernel out of its buffers.
struct Walk {
  const int32_t *indptr, *indices;  // [patterns, lines + 1], and the crossing line of each block
  const int32_t* order;             // where in values each block lies, or null if they lie in this order
  int lines, crossing_lines, blocks;
  Divisor sharers;  // consecutive matrices that have one pattern

  HOST_DEVICE int start(int matrix, int line) const {
    return least<uint32_t>(indptr[int64_t{matrix / sharers} * (lines + 1) + line], blocks);
  }

  HOST_DEVICE bool broken(int matrix) const {
    return has_broken_ends(indptr + int64_t{matrix / sharers} * (lines + 1), lines, blocks);
  }

  HOST_DEVICE int crossing(int matrix, int i) const {
    return least<uint32_t>(indices[int64_t{matrix / sharers} * blocks + i], crossing_lines - 1);
  }

  HOST_DEVICE int stored(int matrix, int i) const {
    return order ? least<uint32_t>(order[int64_t{matrix / sharers} * blocks + i], blocks - 1) : i;
  }

  // The line of the i-th block, or `lines` if it is padding.
  HOST_DEVICE int line_of(int matrix, int i) const {
    int low = 0, high = lines;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      start(matrix, middle + 1) <= i ? low = middle + 1 : high = middle;
    }
    return low;
  }
};

// y = activation(x @ w + bias) for a stack of w[k, n], walked by block column. A product with the transpose
// of the stored matrix is the same job on its block rows. No dimension is zero.
struct Matmul {
  int matrices, m, k, n;
  int block_k, width;  // of a block, along k and along n
  bool k_last;         // a block lies as [width, block_k], not [block_k, width]
  bool x_tokens_last, y_tokens_last;
  DType dtype, values_dtype;  // the same, unless the values have 8 bits
  const void *x, *values;
  Walk walk;
  Output out;

  HOST_DEVICE Extent x_extent() const { return {m, k, x_tokens_last}; }
  HOST_DEVICE Extent y_extent() const { return {m, n, y_tokens_last}; }

  HOST_DEVICE int64_t block_offset(int matrix, int stored) const {
    return (int64_t{matrix} * walk.blocks + stored) * block_k * width;
  }

  // What is left of a block inside the matrix. Its overhang may hold anything, NaN included.
  HOST_DEVICE int live_k(int row) const { return least(block_k, k - row * block_k); }
  HOST_DEVICE int live_width(int column) const { return least(width, n - column * width); }
};

// The blocks of a.T @ b, summed over m tokens, with zeros as padding. No dimension is zero.
struct Sampled {
  int matrices, m, k, n;  // a has k features and b has n
  int height, width;      // of a block, along k and along n
  bool by_column;         // what the walk's lines are
  bool a_tokens_last, b_tokens_last;
  DType dtype, values_dtype;  // of a and b, and of the result
  const void *a, *b;
  void* values;
  Walk walk;

  HOST_DEVICE Extent a_extent() const { return {m, k, a_tokens_last}; }
  HOST_DEVICE Extent b_extent() const { return {m, n, b_tokens_last}; }

  struct Block {
    int64_t offset;     // in values
    int row, column;    // of its first entry in the matrix
    int rows, columns;  // that lie inside the matrix: none in a block that is padding
    bool broken;        // its pattern is, and it becomes NaN
  };

  // A block as a result of its own.
  HOST_DEVICE Output output(const Block& block) const {
    return {static_cast<char*>(values) + block.offset * size_of(values_dtype), nullptr, values_dtype,
            values_dtype, Activation::kNone};
  }

  HOST_DEVICE Block block(int matrix, int i) const {
    const bool broken = walk.broken(matrix);
    const int line = walk.line_of(matrix, i);
    const int64_t first = int64_t{matrix} * walk.blocks, size = int64_t{height} * width;
    if (line == walk.lines || broken) return {(first + i) * size, 0, 0, 0, 0, broken};
    const int crossing = walk.crossing(matrix, i);
    const int row = (by_column ? crossing : line) * height, column = (by_column ? line : crossing) * width;
    return {(first + walk.stored(matrix, i)) * size,
            row,
            column,
            least(height, k - row),
            least(width, n - column),
            false};
  }
};

}  // namespace jaxsparse::block
