// From a vector of sums to stored results: scales, bias, activation and one rounding.
#pragma once

#include "common/activation.h"
#include "common/simd.h"

namespace jaxsparse {
namespace {

// Rounding is to nearest, ties to even.
HOST_DEVICE void round_to(float* to, float x) { *to = x; }
HOST_DEVICE void round_to(double* to, double x) { *to = x; }
HOST_DEVICE void round_to(int32_t* to, int32_t x) { *to = x; }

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

// Rounds the first `count` lanes to y[offset], y[offset + stride] and so on.
template <typename Real>
HOST_DEVICE void store(void* y, DType dtype, int64_t offset, int64_t stride, int count, Simd<Real> results) {
  const auto put = [&](auto* to) {
    if (count >= kLanes<Real> && stride == 1) {
      for (int i = 0; i < kLanes<Real>; ++i) round_to(to + offset + i, results[i]);
    } else {
      for (int i = 0; i < least(count, kLanes<Real>); ++i) round_to(to + offset + i * stride, results[i]);
    }
  };
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::kBF16) return put(static_cast<bf16*>(y));
    if (dtype == DType::kF16) return put(static_cast<f16*>(y));
  }
  put(static_cast<Real*>(y));
}

// Finishes `count` neighbouring features of one token from `at` on, or as many tokens of one feature.
template <typename Real, bool AlongTokens = false>
void finish(const Output& out, const Extent& y, Place at, int count, Simd<Real> sums) {
  // Numbers that are one for each lane, or one for all.
  const auto spread = [](bool each, Simd<Real> loaded) { return each ? loaded : loaded[0] - Simd<Real>{}; };
  const int features = AlongTokens ? 1 : count, tokens = AlongTokens ? count : 1;
  if constexpr (std::is_integral_v<Real>) {
    if (out.dtype != DType::kI32)
      return finish<float, AlongTokens>(out, y, at, count, __builtin_convertvector(sums, Simd<float>));
    if (out.bias)
      sums += spread(!AlongTokens, load<Real>(static_cast<const Real*>(out.bias) + at.feature, features));
  } else {
    if constexpr (std::is_same_v<Real, float>) {
      const int64_t matrix = at.matrix;
      if (out.x_scale)
        sums *= spread(AlongTokens, load<Real>(out.x_scale + matrix * y.tokens + at.token, tokens));
      if (out.scale)
        sums *= spread(!AlongTokens, load<Real>(out.scale + matrix * y.features + at.feature, features));
    }
    if (out.bias) sums += spread(!AlongTokens, load<Real>(out.bias, out.bias_dtype, at.feature, features));
    if (out.activation != Activation::kNone) {
      Real lanes[kLanes<Real>];
      std::memcpy(lanes, &sums, sizeof lanes);
      activate(out.activation, lanes);
      sums = read_as<Simd<Real>>(lanes);
    }
  }
  const int64_t stride = AlongTokens == y.tokens_last ? 1 : AlongTokens ? y.features : y.tokens;
  store<Real>(out.y, out.dtype, y.offset(at), stride, count, sums);
}

// Finishes a square of sums whose vectors hold tokens, along whichever axis of y is contiguous.
template <typename Real>
void finish_square(const Output& out, const Extent& y, Place at, int features, Square<Real>& sums) {
  const int tokens = least(kLanes<Real>, y.tokens - at.token);
  features = least(kLanes<Real>, features);
  if (y.tokens_last) {
    for (int f = 0; f < features; ++f)
      finish<Real, true>(out, y, {at.matrix, at.token, at.feature + f}, tokens, sums[f]);
  } else {
    transpose<Real>(sums);
    for (int t = 0; t < tokens; ++t)
      finish<Real>(out, y, {at.matrix, at.token + t, at.feature}, features, sums[t]);
  }
}

}  // namespace
}  // namespace jaxsparse
