// Element types on the device, and loads and stores of several that stop at the edge of a matrix.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "common/types.h"

namespace jaxsparse {

using bf16 = __nv_bfloat16;
using f16 = __half;
using f8 = __nv_fp8_e4m3;

// The type that products of T are summed in.
template <typename T>
using AccType = std::conditional_t<std::is_same_v<T, double>, double,
                                   std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>>;

template <typename To, typename From>
HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// Calls fn with a value of the 16-bit type that dtype names.
template <typename Fn>
auto with_half(DType dtype, Fn fn) {
  return dtype == DType::kBF16 ? fn(bf16{}) : fn(f16{});
}

// Calls fn with a value of the type that dtype names, for every type that tensor cores take.
template <typename Fn>
auto with_narrow(DType dtype, Fn fn) {
  return dtype == DType::kI8 ? fn(int8_t{}) : dtype == DType::kF8 ? fn(f8{}) : with_half(dtype, fn);
}

// Calls fn with a flag as a constant.
template <typename Fn>
DEVICE void with_flag(bool flag, Fn fn) {
  flag ? fn(std::true_type()) : fn(std::false_type());
}

// Rounds two floats to T, `low` in the low half.
template <typename T>
DEVICE uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<T, bf16>) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
}

template <typename T>
using Pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;

// Multiplies two values of T by a factor, which is first rounded to T.
template <typename T>
DEVICE uint32_t multiply_pair(uint32_t pair, float factor) {
  return bit_cast<uint32_t>(
      __hmul2(bit_cast<Pair<T>>(pair), bit_cast<Pair<T>>(round_pair<T>(factor, factor))));
}

// Reads one element of a dtype that is summed as S.
template <typename S>
DEVICE S load_as(const void* data, DType dtype, int64_t i) {
  if constexpr (std::is_same_v<S, double>) {
    return static_cast<const double*>(data)[i];
  } else if constexpr (std::is_same_v<S, int32_t>) {
    return dtype == DType::kI8 ? static_cast<const int8_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  } else {
    if (dtype == DType::kF32) return static_cast<const float*>(data)[i];
    if (dtype == DType::kBF16) return float(static_cast<const bf16*>(data)[i]);
    if (dtype == DType::kF16) return float(static_cast<const f16*>(data)[i]);
    return dtype == DType::kI8 ? static_cast<const int8_t*>(data)[i] : float(static_cast<const f8*>(data)[i]);
  }
}

// Count neighbouring elements, which move in as few instructions as their size allows.
template <typename E, int Count>
union alignas(std::clamp<size_t>(sizeof(E) * Count, 4, 16)) Vector {
  E at[Count];
  uint32_t words[ceil_div(sizeof(E) * Count, 4)];
};

// Element i of a vector, in the type of the sums.
template <typename T, int Count>
DEVICE AccType<T> widened(const Vector<T, Count>& vector, int i) {
  if constexpr (std::is_same_v<T, bf16>) {
    return bit_cast<float>(i % 2 ? vector.words[i / 2] & 0xFFFF0000 : vector.words[i / 2] << 16);
  } else if constexpr (std::is_same_v<T, f16>) {
    const __half2 pair = bit_cast<__half2>(vector.words[i / 2]);
    return i % 2 ? __high2float(pair) : __low2float(pair);
  } else {
    return vector.at[i];
  }
}

// Reads the first `valid` elements, which may be none or more than Count, and gives zeros for the rest.
// Aligned promises that the address suits a Vector and that the edge never falls inside one.
template <int Count, bool Aligned, typename E>
DEVICE Vector<E, Count> load(const E* from, int valid) {
  Vector<E, Count> vector = {};
  if constexpr (Aligned) {
    if (valid > 0) vector = *reinterpret_cast<const Vector<E, Count>*>(from);
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i < valid) vector.at[i] = from[i];
    }
  }
  return vector;
}

template <bool Aligned, typename E, int Count>
DEVICE void store(E* to, const Vector<E, Count>& vector, int valid) {
  if constexpr (Aligned) {
    if (valid > 0) *reinterpret_cast<Vector<E, Count>*>(to) = vector;
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i < valid) to[i] = vector.at[i];
    }
  }
}

}  // namespace jaxsparse
