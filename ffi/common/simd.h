// Vectors as wide as the instruction set being compiled for, and the element types that load into them.
// Everything here has internal linkage, so the linker cannot put one set's code in place of another's.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "common/isa.h"
#include "common/types.h"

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

struct f8 {
  uint8_t bits;
};

// Calls fn with a value of the type that x of this dtype is summed in.
template <typename Fn>
void with_acc(DType dtype, Fn fn) {
  if (dtype == DType::kI8) return fn(int32_t{});
  dtype == DType::kF64 ? fn(double{}) : fn(float{});
}

// Calls fn with a value of the type that dtype names, which must be one that loads into vectors of Real.
template <typename Real, typename Fn>
HOST_DEVICE auto with_type(DType dtype, Fn fn) {
  if constexpr (std::is_same_v<Real, double>) {
    return fn(double{});
  } else if constexpr (std::is_same_v<Real, int32_t>) {
    return fn(int8_t{});
  } else {
    if (dtype == DType::kF32) return fn(float{});
    if (dtype == DType::kBF16) return fn(bf16{});
    if (dtype == DType::kF16) return fn(f16{});
    return dtype == DType::kI8 ? fn(int8_t{}) : fn(f8{});
  }
}

template <typename To>
HOST_DEVICE To read_as(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

// One store, where memcpy would go through the stack in parts.
template <typename From>
HOST_DEVICE void write_as(void* to, From from) {
  struct __attribute__((packed, may_alias)) Unaligned {
    From value;
  };
  static_cast<Unaligned*>(to)->value = from;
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

HOST_DEVICE Simd<float> widen(const float* from) { return read_as<Simd<float>>(from); }
HOST_DEVICE Simd<double> widen(const double* from) { return read_as<Simd<double>>(from); }
HOST_DEVICE Simd<int32_t> widen(const int32_t* from) { return read_as<Simd<int32_t>>(from); }

HOST_DEVICE Simd<int32_t> widen(const int8_t* from) {
#if defined(JAXSPARSE_ISA_AVX512)
  return Simd<int32_t>(_mm512_cvtepi8_epi32(read_as<__m128i>(from)));
#elif defined(JAXSPARSE_ISA_AVX2)
  return Simd<int32_t>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read_as<int64_t>(from))));
#else
  return __builtin_convertvector(read_as<Simd<int8_t, float>>(from), Simd<int32_t>);
#endif
}

HOST_DEVICE Simd<float> widen(const bf16* from) {
  return Simd<float>(Simd<uint32_t>(load_words<float>(from)) << 16);
}

HOST_DEVICE Simd<float> widen(const f8* from) {
  using Bits = Index<float>;
  const Bits bits = widen(reinterpret_cast<const int8_t*>(from)), size = bits & 0x7F;
  const Bits small = Bits(__builtin_convertvector(size, Simd<float>) * 0x1p-9f);
  const Bits normal = (size << 20) + ((127 - 7) << 23);
  return Simd<float>((size < 8 ? small : normal) | (size == 0x7F) | (bits & INT32_MIN));  // all ones is NaN
}

HOST_DEVICE Simd<float> widen(const f16* from) {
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
HOST_DEVICE auto read_first(const E* from, int64_t count, Read read) {
  if (__builtin_expect(count >= kLanes<Real>, 1)) return read(from);
  E padded[kLanes<Real>] = {};
  for (int i = 0; i < count; ++i) padded[i] = from[i];
  return read(padded);
}

template <typename Real, typename T>
HOST_DEVICE Simd<Real> load(const T* from, int64_t count = kLanes<Real>) {
  return __builtin_convertvector(read_first<Real>(from, count, [](const T* all) { return widen(all); }),
                                 Simd<Real>);
}

template <typename Real>
HOST_DEVICE Simd<Real> load(const void* data, DType dtype, int64_t offset, int64_t count) {
  return with_type<Real>(
      dtype, [&](auto type) { return load<Real>(static_cast<const decltype(type)*>(data) + offset, count); });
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
    return Simd<Real>(_mm512_permutevar_ps(_mm512_broadcast_f32x4(read_as<__m128>(four)), __m512i(index)));
#elif defined(JAXSPARSE_ISA_AVX2)
  if constexpr (sizeof(Real) == 4) {
    return Simd<Real>(
        _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(four)), __m256i(index)));
  }
#endif
  const Simd<Real> zero = {};
  const auto odd = (index & 1) != 0;
  return (index & 2) != 0 ? (odd ? four[3] - zero : four[2] - zero) : (odd ? four[1] - zero : four[0] - zero);
}

// Lane i of the result is lane index[i] of the vector, modulo the number of lanes.
template <typename Real>
HOST_DEVICE Simd<Real> permute(Simd<Real> vector, Index<Real> index) {
#ifdef JAXSPARSE_ISA_AVX2
  if constexpr (sizeof(Real) == 4)
    return Simd<Real>(_mm256_permutevar8x32_ps(__m256(vector), __m256i(index)));
#endif
  Simd<Real> permuted;
  for (int i = 0; i < kLanes<Real>; ++i) permuted[i] = vector[index[i] & (kLanes<Real> - 1)];
  return permuted;
}

// Lane i of the result is from[index[i]]. Indices are below 2^31.
template <typename Real>
HOST_DEVICE Simd<Real> gather(const Real* from, Simd<uint32_t, Real> index) {
#if defined(JAXSPARSE_ISA_AVX512)
  if constexpr (sizeof(Real) == 4) return Simd<Real>(_mm512_i32gather_ps(__m512i(index), from, 4));
#elif defined(JAXSPARSE_ISA_AVX2)
  if constexpr (sizeof(Real) == 4) return Simd<Real>(_mm256_i32gather_ps(from, __m256i(index), 4));
#endif
  Simd<Real> gathered;
  for (int i = 0; i < kLanes<Real>; ++i) gathered[i] = from[index[i]];
  return gathered;
}

// Lane i of the result is lane Pick::lane(i) of a and b laid end to end.
template <typename Real, typename Pick, size_t... Lane>
HOST_DEVICE Simd<Real> shuffle(Simd<Real> a, Simd<Real> b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(Lane)...);
#else
  return __builtin_shuffle(a, b, Index<Real>{Pick::lane(Lane)...});
#endif
}

// Divides two vectors into runs of Run lanes, and takes run Odd of each pair of runs from both in turn.
template <typename Real, int Run, int Odd>
struct Runs {
  static constexpr int lane(int i) { return (i & ~Run) + Odd * Run + (i & Run ? kLanes<Real> : 0); }

  HOST_DEVICE static Simd<Real> of(Simd<Real> a, Simd<Real> b) {
    return shuffle<Real, Runs>(a, b, std::make_index_sequence<kLanes<Real>>());
  }
};

template <typename Real>
using Square = Simd<Real>[kLanes<Real>];

template <typename Real, int Run = kLanes<Real> / 2>
HOST_DEVICE void transpose(Square<Real>& rows) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<Real>; ++i) {
    if (i & Run) continue;
    const Simd<Real> a = rows[i], b = rows[i + Run];
    rows[i] = Runs<Real, Run, 0>::of(a, b), rows[i + Run] = Runs<Real, Run, 1>::of(a, b);
  }
  if constexpr (Run > 1) transpose<Real, Run / 2>(rows);
}

// Lane i of the result is the sum of the lanes of rows[i]. Overwrites the rows.
template <typename Real, int Run = kLanes<Real> / 2>
HOST_DEVICE Simd<Real> sum_each(Square<Real>& rows) {
#pragma GCC unroll 8
  for (int i = 0; i < Run; ++i)
    rows[i] = Runs<Real, Run, 0>::of(rows[i], rows[i + Run]) + Runs<Real, Run, 1>::of(rows[i], rows[i + Run]);
  if constexpr (Run > 1) return sum_each<Real, Run / 2>(rows);
  return rows[0];
}

// Combines the lanes of a vector.
template <typename Real, typename Op, int Run = kLanes<Real> / 2>
HOST_DEVICE Real fold(Simd<Real> vector, Op op) {
  vector = op(vector, Runs<Real, Run, 1>::of(vector, vector));
  if constexpr (Run > 1) return fold<Real, Op, Run / 2>(vector, op);
  return vector[0];
}

// Replaces all but the first `count` lanes.
template <typename Real>
HOST_DEVICE Simd<Real> keep_first(Simd<Real> vector, int count, Simd<Real> rest = Simd<Real>{}) {
  Index<Real> lanes = {};
  for (int i = 0; i < kLanes<Real>; ++i) lanes[i] = i;
  return lanes < count ? vector : rest;
}

// Calls fn with `count`, which is from 1 to Most, as a constant.
template <int Most, typename Fn>
HOST_DEVICE void with_count(int count, Fn fn) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, fn);
  }
  fn(std::integral_constant<int, Most>());
}

}  // namespace
}  // namespace jaxsparse
