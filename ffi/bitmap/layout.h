// The bitmap layout, which jaxsparse/_src/formats/bitmap/layout.py draws, and the jobs that its kernels take.
#pragma once

#include "common/types.h"

namespace jaxsparse::bitmap {

constexpr int kWordRows = 16, kTileRows = 32, kStrip = 64, kTileEntries = kTileRows * kStrip;

// The stored values of some consecutive tiles. A count of -1 says that their offsets cannot be right.
struct Span {
  int first, count;
};

// A stack of matrices [k, n], stored as values[matrices, nse], bits[matrices / sharers, words, n] and
// offsets[matrices / sharers, tiles + 1].
struct Shape {
  int matrices;
  Divisor sharers;  // consecutive matrices that have one pattern
  int k, n, nse;
  const uint16_t* bits;
  const int32_t* offsets;

  HOST_DEVICE int words() const { return ceil_div(k, kWordRows); }
  HOST_DEVICE int strips() const { return ceil_div(n, kStrip); }
  HOST_DEVICE int strip_tiles() const { return ceil_div(k, kTileRows); }
  HOST_DEVICE int tiles() const { return strips() * strip_tiles(); }

  HOST_DEVICE int64_t dense_offset(int matrix) const { return int64_t{matrix} * k * n; }
  HOST_DEVICE int64_t values_offset(int matrix) const { return int64_t{matrix} * nse; }
  HOST_DEVICE const uint16_t* bits_of(int matrix) const {
    return bits + int64_t{matrix / sharers} * words() * n;
  }
  HOST_DEVICE const int32_t* offsets_of(int matrix) const {
    return offsets + int64_t{matrix / sharers} * (tiles() + 1);
  }

  // Kernels give NaN for a whole matrix if this holds, and otherwise for whatever depends on a tile whose
  // span does not have as many values as the tile has bits.
  HOST_DEVICE bool is_broken(int matrix) const { return has_broken_ends(offsets_of(matrix), tiles(), nse); }

  // Returns the span between two offsets, if it lies inside the values and is not longer than `most`.
  HOST_DEVICE Span span(int first, int last, int most) const {
    const bool sound = first >= 0 && first <= last && last <= nse && last - first <= most;
    return sound ? Span{first, last - first} : Span{0, -1};
  }
};

// y[matrices, m, outputs] = activation(x[matrices, m, inputs] @ w + bias), or the same with w.T. No dimension
// is zero.
struct Matmul : Shape, Layer {
  int m;
  bool transposed;
  DType dtype, values_dtype;  // the same, unless the values have 8 bits
  const void* x;
  const void* values;
  Output out;
  Ragged ragged;  // never with `transposed`

  HOST_DEVICE int inputs() const { return transposed ? n : k; }
  HOST_DEVICE int outputs() const { return transposed ? k : n; }
  HOST_DEVICE int stored_matrices() const { return layer ? layers : matrices; }
  HOST_DEVICE int planes() const { return ragged.sizes ? 1 : matrices; }  // of x and y
};

// Conversions move bits, so they know only the size of an element.
struct Convert : Shape {
  bool expands;  // from values to dense; or else it gathers the other way
  int element_size;
  void* dense;
  void* values;
};

}  // namespace jaxsparse::bitmap
