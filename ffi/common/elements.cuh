// Element types on the device, and loads and stores of several that stop at the edge of a matrix.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <type_traits>

#include "common/types.h"

namespace jaxsparse {

using bf16 = __nv_bfloat16;
using f16 = __half;

// Calls fn with a value of the 16-bit type that dtype names.
template <typename Fn>
auto with_half(DType dtype, Fn fn) {
  return dtype == DType::kBF16 ? fn(bf16{}) : fn(f16{});
}

// Rounds two floats to T, `low` in the low half.
template <typename T>
DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

// Count neighbouring elements, which move in as few instructions as their size allows.
template <typename E, int Count>
union alignas(std::clamp<size_t>(sizeof(E) * Count, 4, 16)) Vector {
  E at[Count];
  uint32_t words[ceil_div(sizeof(E) * Count, 4)];
};

// Reads the first `valid` elements, which may be none or more than Count, and gives zeros for the rest.
// Aligned promises that the address suits a Vector and that the edge never cuts one.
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
