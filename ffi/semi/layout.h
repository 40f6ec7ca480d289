// The 2:4 layout, which jaxsparse/_src/formats/semi/layout.py draws, and the jobs that its kernels take.
#pragma once

#include "common/types.h"

namespace jaxsparse::semi {

// A stack of matrices [k, n], stored as values[matrices, 8 * words, n] and meta[matrices / sharers, words,
// n].
struct Shape {
  int matrices;
  Divisor sharers;  // consecutive matrices that have one pattern
  int k, n;

  HOST_DEVICE int words() const { return ceil_div(k, 16); }

  // Rows of values from here on are padding. They may hold anything, NaN included.
  HOST_DEVICE int live_rows() const { return k / 4 * 2 + (k % 4 < 2 ? k % 4 : 2); }

  // The rows of values of so many bits, padding included. With 4 bits, byte i of each 8 in a column holds
  // value i of 16 in its low half, and value i + 8 in its high half.
  HOST_DEVICE int stored_rows(int bits) const { return 8 * (bits == 4 ? ceil_div(k, 32) : words()); }

  // Those that a kernel may multiply. Padding of 4 bits is always finite, and meets zeros.
  HOST_DEVICE int live_rows(int bits) const { return bits == 4 ? stored_rows(4) : live_rows(); }

  HOST_DEVICE int64_t dense_offset(int matrix) const { return int64_t{matrix} * k * n; }
  HOST_DEVICE int64_t values_offset(int matrix, int bits = 16) const {
    return int64_t{matrix} * stored_rows(bits) * n;
  }
  HOST_DEVICE int64_t meta_offset(int matrix) const { return int64_t{matrix / sharers} * words() * n; }

  // Kernels test two words of each column, the first and the middle one, and make the column NaN if either
  // is not valid. This is the offset in meta of row i of that sample.
  HOST_DEVICE int64_t sample_offset(int matrix, int i) const {
    return meta_offset(matrix) + int64_t{i} * (words() / 2) * n;
  }
};

// Whether the two positions of each of a word's four codes rise.
HOST_DEVICE bool is_valid(uint32_t word) {
  return (((word >> 2 & 0x3333) + 0x3333 - (word & 0x3333)) & 0x4444) == 0x4444;
}

// Groups of inputs that share a scale are whole runs of so many, which is what one tensor-core instruction
// takes.
constexpr int kRun = 32;

// The scales[matrices, count, n] by which values are multiplied, one for each group of a column.
struct Groups {
  const float* scales = nullptr;
  int count = 0;
  Divisor runs = Divisor(1);  // in each

  // Returns the row of scales for a run of inputs. Runs past the end have that of the last.
  HOST_DEVICE const float* row(int matrix, int run, int n) const {
    return scales + (int64_t{matrix} * count + least(run / runs, count - 1)) * n;
  }
};

// y[matrices, m, n] = activation(x[matrices, m, k] @ w + bias). No dimension is zero.
struct Matmul : Shape, Layer {
  int m;
  DType dtype, values_dtype;  // the same, unless the values have 8 bits or 4
  const void* x;
  const void* values;
  const uint16_t* meta;
  Output out;
  Groups groups;  // which values of 4 bits always have, and values of 8 bits may
  Ragged ragged;

  HOST_DEVICE int stored_matrices() const { return layer ? layers : matrices; }
  HOST_DEVICE int planes() const { return ragged.sizes ? 1 : matrices; }  // of x and y
};

enum class Conversion {
  kPack,    // dense -> values and meta: the two largest magnitudes of each group, which are floats
  kGather,  // dense and meta -> values
  kExpand,  // values and meta -> dense
};

// Conversions move bits, so they know only the size of an element.
struct Convert : Shape {
  Conversion conversion;
  int element_size;
  void* dense;
  void* values;
  uint16_t* meta;
};

// The position in its group of the row-th of the 8 values that a word describes.
template <typename Word>
HOST_DEVICE Word position(Word word, int row) {
  return word >> 2 * row & 3;
}

template <typename E>
HOST_DEVICE E pick(E a, E b, E c, E d, uint16_t position) {
  return position & 2 ? (position & 1 ? d : c) : (position & 1 ? b : a);
}

// Entry `at` of a group that stores `first` and `second`; the group's code is the lowest nibble of `code`.
template <typename E>
HOST_DEVICE E entry(E first, E second, uint16_t code, uint16_t at) {
  return position(code, 0) == at ? first : position(code, 1) == at ? second : E(0);
}

// The code of the two largest magnitudes among four floats, given as bits. NaN is largest, and the earlier
// position wins a tie, so zeros past the last row lose to every real entry.
template <typename Bits>
HOST_DEVICE uint16_t largest_two(Bits a, Bits b, Bits c, Bits d) {
  a <<= 1, b <<= 1, c <<= 1, d <<= 1;
  const uint16_t ab = a >= b, ac = a >= c, ad = a >= d, bc = b >= c, bd = b >= d, cd = c >= d;
  // An entry stays if it beats at least two others.
  const bool keep_a = ab + ac + ad >= 2, keep_b = bc + bd > ab, keep_c = ac + bc <= cd,
             keep_d = ad + bd + cd <= 1;
  const uint16_t first = keep_a ? 0 : keep_b ? 1 : 2, second = keep_d ? 3 : keep_c ? 2 : 1;
  return first | second << 2;
}

}  // namespace jaxsparse::semi
