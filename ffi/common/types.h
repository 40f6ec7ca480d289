// The vocabulary that every kernel shares, on the host and on the device.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace jaxsparse {

// kF8 is float8_e4m3fn. An element of kI4 is a byte, which holds two numbers.
enum class DType { kBF16, kF16, kF32, kF64, kI8, kF8, kI32, kI4 };

// Numbered as in jaxsparse/_src/core/epilogue.py.
enum class Activation { kNone, kRelu, kGelu, kGeluExact, kSilu };

// Below 2^31 by more than any tile, so that rounding a dimension up to whole tiles still fits an int.
constexpr int64_t kMaxDimension = (int64_t{1} << 31) - 65536;

// Where a product goes: y = activation(sums * x_scale * scale + bias), rounded once.
struct Output {
  void* y;
  const void* bias;  // [n], or null
  DType dtype, bias_dtype;
  Activation activation;
  const float* scale = nullptr;    // [matrices, n]
  const float* x_scale = nullptr;  // [matrices, m]
};

// If `layer` is set, it has the index of each of a product's matrices in leaves that hold `layers`.
struct Layer {
  const int32_t* layer = nullptr;
  int layers = 0;

  // Returns where a matrix lies in the leaves. Only the device that runs the job can call it.
  HOST_DEVICE int stored(int matrix) const {
    if (!layer) return matrix;
    const int index = layer[matrix];
    return index < 0 ? 0 : index < layers ? index : layers - 1;
  }
};

// If `sizes` is set, x and y have m rows in all, and each matrix takes so many of them in turn. Rows that
// none takes are zero in y. If a size is negative, or the rows are too few, all of y is NaN.
struct Ragged {
  const int32_t* sizes = nullptr;
  const int32_t* start = nullptr;  // the first matrix's first row, unless that is 0
  int all_groups = 0;              // those of other devices too, among which the rows are divided
  void* scratch = nullptr;
  int64_t scratch_size = 0;
};

// An element of a dense operand or result.
struct TileCoord {
  int matrix, token, feature;

  // Returns the row among those of all matrices, in a product of `p.m` tokens each.
  template <typename Product>
  HOST_DEVICE int64_t row(const Product& p) const {
    return int64_t{matrix} * p.m + token;
  }
};

// The corner of a tile, in a product that may be ragged. Its tokens lie in one `plane` of x and y, and of
// their rows it owns those from `begin` on and before `end`, as far as it reaches.
struct RowTile : TileCoord {
  int plane, begin, end;

  // For a product in which every matrix has so many rows.
  HOST_DEVICE static RowTile of(TileCoord at, int rows) { return {at, at.matrix, at.token, rows}; }

  HOST_DEVICE bool empty() const { return begin >= end; }

  template <typename Product>
  HOST_DEVICE int64_t row(const Product& p) const {
    return int64_t{plane} * p.m + token;
  }
};

// The shape of one: [matrices, tokens, features], or [matrices, features, tokens].
struct Extent {
  int tokens, features;
  bool tokens_last = false;

  HOST_DEVICE int64_t offset(TileCoord at) const {
    return tokens_last ? (int64_t{at.matrix} * features + at.feature) * tokens + at.token
                       : (int64_t{at.matrix} * tokens + at.token) * features + at.feature;
  }
};

HOST_DEVICE constexpr int size_of(DType dtype) {
  if (dtype == DType::kI8 || dtype == DType::kF8 || dtype == DType::kI4) return 1;
  return dtype == DType::kF64 ? 8 : dtype == DType::kF32 || dtype == DType::kI32 ? 4 : 2;
}

HOST_DEVICE constexpr int bits_of(DType dtype) { return dtype == DType::kI4 ? 4 : 8 * size_of(dtype); }

HOST_DEVICE constexpr DType acc_dtype(DType dtype) {
  return dtype == DType::kF64 ? dtype : dtype == DType::kI8 ? DType::kI32 : DType::kF32;
}

template <typename T>
HOST_DEVICE constexpr T least(T a, T b) {
  return a < b ? a : b;
}

template <typename A, typename B>
HOST_DEVICE constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <typename A, typename B>
HOST_DEVICE constexpr A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// Divides numbers below 2^31 by a multiplication. A GPU's division takes over a hundred cycles, and a
// kernel's first load waits for several.
struct Divisor {
  int value, shift;
  uint32_t inverse;

  Divisor() = default;
  HOST_DEVICE explicit Divisor(int d) : value(d), shift(31) {
    while (int64_t{1} << (shift - 31) < d) ++shift;
    inverse = ceil_div(uint64_t{1} << shift, d);
  }

  friend HOST_DEVICE int operator/(int n, const Divisor& d) {
    return uint64_t{uint32_t(n)} * d.inverse >> d.shift;
  }
  friend HOST_DEVICE int operator%(int n, const Divisor& d) { return n - n / d * d.value; }
};

// Whether the `indptr` of a list of `capacity` entries starts or ends where no valid one does. Arithmetic on
// every leaf of a matrix leaves it so, and so does the mark of bad traced input. Kernels then give NaN.
HOST_DEVICE bool has_broken_ends(const int32_t* indptr, int lines, int capacity) {
  return (indptr[0] != 0) | (uint32_t(indptr[lines]) > uint32_t(capacity));
}

HOST_DEVICE bool is_aligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Calls fn with a zero of the unsigned type of that size, for kernels that only move bits.
template <typename Fn>
auto with_bits(int bytes, Fn fn) {
  if (bytes == 2) return fn(uint16_t{});
  if (bytes == 4) return fn(uint32_t{});
  return fn(uint64_t{});
}

}  // namespace jaxsparse
