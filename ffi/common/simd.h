// Vectors as wide as the instruction set being compiled for, and the element types that load into them.
// Everything here has internal linkage, so the linker cannot put one set's code in place of another's.
#pragma once

#include <cstring>
#include <type_traits>

#include "common/activation.h"
#include "common/isa.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace jaxsparse {
namespace {

constexpr int kVectorBytes = kCompiledIsa == Isa::kAvx512 ? 64 : kCompiledIsa == Isa::kAvx2 ? 32 : 16;

template <typename E, int Lanes>
struct VectorType {
  typedef E type __attribute__((vector_size(sizeof(E) * Lanes)));
};

template <typename Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);

// One E for each lane of a vector of Real.
template <typename E, typename Real = E>
using Simd = typename VectorType<E, kLanes<Real>>::type;

template <typename Real>
using Index = Simd<std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>>;

struct bf16 {
  uint16_t bits;
};

struct f16 {
  uint16_t bits;
};

// The type that sums of T are kept in.
template <typename T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename Fn>
void with_type(DType dtype, Fn fn) {
  if (dtype == DType::kBF16) return fn(bf16{});
  if (dtype == DType::kF16) return fn(f16{});
  if (dtype == DType::kF32) return fn(float{});
  fn(double{});
}

template <typename T>
HOST_DEVICE T least(T a, T b) {
  return a < b ? a : b;
}

template <typename To>
HOST_DEVICE To read_as(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

template <typename To, typename From>
HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return read_as<To>(&from);
}

// A vector's worth of 16-bit words, one to a lane.
template <typename Real>
HOST_DEVICE Index<Real> load_words(const void* from) {
#if defined(JAXSPARSE_ISA_AVX512)
  if constexpr (sizeof(Real) == 4) return Index<Real>(_mm512_cvtepu16_epi32(read_as<__m256i>(from)));
#elif defined(JAXSPARSE_ISA_AVX2)
  if constexpr (sizeof(Real) == 4) return Index<Real>(_mm256_cvtepu16_epi32(read_as<__m128i>(from)));
#endif
  return __builtin_convertvector(read_as<Simd<uint16_t, Real>>(from), Index<Real>);
}

HOST_DEVICE Simd<float> load(const float* from) { return read_as<Simd<float>>(from); }
HOST_DEVICE Simd<double> load(const double* from) { return read_as<Simd<double>>(from); }
HOST_DEVICE Simd<float> load(const bf16* from) {
  return Simd<float>(Simd<uint32_t>(load_words<float>(from)) << 16);
}

HOST_DEVICE Simd<float> load(const f16* from) {
#if defined(JAXSPARSE_ISA_AVX512)
  return _mm512_cvtph_ps(read_as<__m256i>(from));
#elif defined(JAXSPARSE_ISA_AVX2)
  return _mm256_cvtph_ps(read_as<__m128i>(from));
#else
  // XLA's threads flush float32 subnormals, so float16's are scaled from integers, not from shifted bits.
  using Bits = Index<float>;
  const Bits bits = load_words<float>(from), size = bits & 0x7FFF;
  const Bits small = Bits(__builtin_convertvector(size, Simd<float>) * 0x1p-24f);
  const Bits normal = (size << 13) + ((127 - 15) << 23), special = size << 13 | 0x7F800000;
  const Bits sign = Bits(Simd<uint32_t>(bits ^ size) << 16);
  return Simd<float>((size < 0x400 ? small : size < 0x7C00 ? normal : special) | sign);
#endif
}

// Calls read on the first `count` elements at `from`, followed by zeros where those do not fill a vector.
template <typename Real, typename E, typename Read>
HOST_DEVICE auto read_first(const E* from, int count, Read read) {
  if (__builtin_expect(count >= kLanes<Real>, 1)) return read(from);
  E padded[kLanes<Real>] = {};
  for (int i = 0; i < count; ++i) padded[i] = from[i];
  return read(padded);
}

template <typename T>
HOST_DEVICE Simd<Sum<T>> load(const T* from, int count) {
  return read_first<Sum<T>>(from, count, [](const T* all) { return load(all); });
}

template <typename Real>
HOST_DEVICE Index<Real> load_words(const uint16_t* from, int count) {
  return read_first<Real>(from, count, [](const uint16_t* all) { return load_words<Real>(all); });
}

// Lane i of the result is four[index[i] & 3].
template <typename Real>
HOST_DEVICE Simd<Real> look_up(const Real* four, Index<Real> index) {
#if defined(JAXSPARSE_ISA_AVX512)
  if constexpr (sizeof(Real) == 4)
    return _mm512_permutevar_ps(_mm512_broadcast_f32x4(_mm_loadu_ps(four)), __m512i(index));
#elif defined(JAXSPARSE_ISA_AVX2)
  if constexpr (sizeof(Real) == 4) {
    return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(four)), __m256i(index));
  }
#endif
  const Simd<Real> zero = {};
  const auto odd = (index & 1) != 0;
  return (index & 2) != 0 ? (odd ? four[3] - zero : four[2] - zero) : (odd ? four[1] - zero : four[0] - zero);
}

// Rounding is to nearest, ties to even.
HOST_DEVICE void round_to(float* to, float x) { *to = x; }
HOST_DEVICE void round_to(double* to, double x) { *to = x; }

HOST_DEVICE void round_to(bf16* to, float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  to->bits = x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

HOST_DEVICE void round_to(f16* to, float x) {
  const uint32_t bits = bit_cast<uint32_t>(x), size = bits & 0x7FFFFFFF;
  // Adding 0.5 leaves a subnormal's digits, rounded, at the end of the sum.
  const uint32_t small = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t normal = (size - ((127 - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const uint32_t magnitude = x != x ? 0x7E00 : size < (127 - 14) << 23 ? small : least(normal, 0x7C00u);
  to->bits = (bits >> 16 & 0x8000) | magnitude;
}

// Adds the bias to the sums of `count` features of one row of y[rows, n], activates them and stores them.
// The bias and y each have type T or the type of the sums.
template <typename T>
HOST_DEVICE void finish(const Output& out, int64_t row, int feature, int n, int count, Simd<Sum<T>> sums) {
  using Real = Sum<T>;
  if (out.bias && size_of(out.bias_dtype) == sizeof(T)) {
    sums += load(static_cast<const T*>(out.bias) + feature, count);
  } else if (out.bias) {
    sums += load(static_cast<const Real*>(out.bias) + feature, count);
  }
  Real lanes[kLanes<Real>];
  std::memcpy(lanes, &sums, sizeof lanes);
  activate(out.activation, lanes);
  const auto put = [&](auto* y) {
    for (int i = 0; i < least(count, kLanes<Real>); ++i) round_to(y + row * n + feature + i, lanes[i]);
  };
  size_of(out.dtype) == sizeof(T) ? put(static_cast<T*>(out.y)) : put(static_cast<Real*>(out.y));
}

}  // namespace
}  // namespace jaxsparse
