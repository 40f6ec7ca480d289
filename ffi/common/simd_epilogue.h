// The CPU's epilogue, from a vector of accumulators to stored results: scales, bias, activation and one
// rounding.
#pragma once

#include "common/activation.h"
#include "common/simd.h"

namespace jaxsparse {
namespace {

using Halves = Simd<uint16_t, float>;

// Rounding is to nearest, ties to even.
HOST_DEVICE Halves round_to_bf16(Simd<float> x) {
  const auto bits = Simd<uint32_t>(x);
  return __builtin_convertvector(x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, Halves);
}

HOST_DEVICE Halves round_to_f16(Simd<float> x) {
  using Bits = Simd<uint32_t>;
  const Bits bits = Bits(x), size = bits & 0x7FFFFFFF;
  // Adding 0.5 leaves a subnormal's digits, rounded, at the end of the sum.
  const Bits small = Bits(Simd<float>(size) + 0.5f) - bit_cast<uint32_t>(0.5f);
  const Bits normal = (size - ((127 - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const Bits finite = size < (127 - 14) << 23 ? small : normal < 0x7C00 ? normal : 0x7C00;
  return __builtin_convertvector((bits >> 16 & 0x8000) | (x != x ? 0x7E00 : finite), Halves);
}

template <typename E, typename Vector>
HOST_DEVICE void store_lanes(E* to, int64_t stride, int count, Vector lanes) {
  constexpr int kCount = sizeof lanes / sizeof(E);
  if (count >= kCount && stride == 1) return write_as(to, lanes);
  for (int i = 0; i < least(count, kCount); ++i) to[i * stride] = lanes[i];
}

// Rounds the first `count` lanes to y[offset], y[offset + stride] and so on.
template <typename Real>
HOST_DEVICE void store(void* y, DType dtype, int64_t offset, int64_t stride, int count, Simd<Real> results) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::kBF16 || dtype == DType::kF16) {
      const Halves rounded = dtype == DType::kBF16 ? round_to_bf16(results) : round_to_f16(results);
      return store_lanes(static_cast<uint16_t*>(y) + offset, stride, count, rounded);
    }
  }
  store_lanes(static_cast<Real*>(y) + offset, stride, count, results);
}

// Finishes `count` neighbouring features of one token from `at` on, or as many tokens of one feature.
template <typename Real, bool AlongTokens = false>
void finish(const Output& out, const Extent& y, TileCoord at, int count, Simd<Real> acc) {
  // Numbers that are one for each lane, or one for all.
  const auto spread = [](bool each, Simd<Real> loaded) { return each ? loaded : loaded[0] - Simd<Real>{}; };
  const int features = AlongTokens ? 1 : count, tokens = AlongTokens ? count : 1;
  if constexpr (std::is_integral_v<Real>) {
    if (out.dtype != DType::kI32)
      return finish<float, AlongTokens>(out, y, at, count, __builtin_convertvector(acc, Simd<float>));
    if (out.bias)
      acc += spread(!AlongTokens, load<Real>(static_cast<const Real*>(out.bias) + at.feature, features));
  } else {
    if constexpr (std::is_same_v<Real, float>) {
      const int64_t matrix = at.matrix;
      if (out.x_scale)
        acc *= spread(AlongTokens, load<Real>(out.x_scale + matrix * y.tokens + at.token, tokens));
      if (out.scale)
        acc *= spread(!AlongTokens, load<Real>(out.scale + matrix * y.features + at.feature, features));
    }
    if (out.bias) acc += spread(!AlongTokens, load<Real>(out.bias, out.bias_dtype, at.feature, features));
    if (out.activation != Activation::kNone) {
      Real lanes[kLanes<Real>];
      std::memcpy(lanes, &acc, sizeof lanes);
      activate(out.activation, lanes);
      acc = read_as<Simd<Real>>(lanes);
    }
  }
  const int64_t stride = AlongTokens == y.tokens_last ? 1 : AlongTokens ? y.features : y.tokens;
  store<Real>(out.y, out.dtype, y.offset(at), stride, count, acc);
}

// Finishes a square of sums whose vectors hold tokens, along whichever axis of y is contiguous.
template <typename Real>
void finish_square(const Output& out, const Extent& y, TileCoord at, int features, Square<Real>& acc) {
  const int tokens = least(kLanes<Real>, y.tokens - at.token);
  features = least(kLanes<Real>, features);
  if (y.tokens_last) {
    for (int f = 0; f < features; ++f)
      finish<Real, true>(out, y, {at.matrix, at.token, at.feature + f}, tokens, acc[f]);
  } else {
    transpose<Real>(acc);
    for (int t = 0; t < tokens; ++t)
      finish<Real>(out, y, {at.matrix, at.token + t, at.feature}, features, acc[t]);
  }
}

}  // namespace
}  // namespace jaxsparse
