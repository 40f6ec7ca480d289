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

enum class DType { kBF16, kF16, kF32, kF64 };

// Numbered as in jaxsparse/_src/core/epilogue.py.
enum class Activation { kNone, kRelu, kGelu, kGeluExact, kSilu };

// Below 2^31 by more than any tile, so that rounding a dimension up to whole tiles still fits an int.
constexpr int64_t kMaxDimension = (int64_t{1} << 31) - 65536;

// Where a product goes: y = activation(sums + bias), rounded once.
struct Output {
  void* y;
  const void* bias;  // one per output feature, or null
  DType dtype, bias_dtype;
  Activation activation;
};

HOST_DEVICE constexpr int size_of(DType dtype) {
  return dtype == DType::kF64 ? 8 : dtype == DType::kF32 ? 4 : 2;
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
  explicit Divisor(int d) : value(d), shift(31) {
    while (int64_t{1} << (shift - 31) < d) ++shift;
    inverse = ceil_div(uint64_t{1} << shift, d);
  }

  friend HOST_DEVICE int operator/(int n, const Divisor& d) {
    return uint64_t{uint32_t(n)} * d.inverse >> d.shift;
  }
  friend HOST_DEVICE int operator%(int n, const Divisor& d) { return n - n / d * d.value; }
};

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
