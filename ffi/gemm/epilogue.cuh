// The epilogue of products with no scales: bias, activation and one rounding. T is the operands' type. The
// bias and the result each have that type or the accumulators' type.
#pragma once

#include <cmath>

#include "common/activation.h"
#include "common/elements.cuh"

namespace jaxsparse {

// The mask of broken features for a pattern that is broken as a whole, or not at all.
DEVICE unsigned all_broken_if(bool broken) { return broken ? ~0u : 0; }

template <typename T>
DEVICE AccType<T> load_bias(const Output& out, int feature, int n) {
  if (!out.bias || feature >= n) return 0;
  if (size_of(out.bias_dtype) != sizeof(T)) return static_cast<const AccType<T>*>(out.bias)[feature];
  return AccType<T>(static_cast<const T*>(out.bias)[feature]);
}

// Finishes features `feature` to `feature + 3` of one row of y[rows, n]. `feature` is a multiple of 4.
// `broken` has a bit for each of them whose pattern is broken, and which so becomes NaN.
template <typename T>
DEVICE void finish(const Output& out, int64_t row, int feature, int n, Vector<AccType<T>, 4> acc,
                   unsigned broken) {
  if (__builtin_expect(out.bias || out.activation != Activation::kNone || broken, 0)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) acc.at[i] += broken >> i & 1 ? NAN : load_bias<T>(out, feature + i, n);
    activate(out.activation, acc.at);
  }
  const auto put = [&](auto* y, const auto& vector) {
    if (__builtin_expect(n % 4 == 0 && is_aligned(y, 16), 1))
      return store<true>(y + row * n + feature, vector, n - feature);
    store<false>(y + row * n + feature, vector, n - feature);
  };
  if constexpr (sizeof(T) == 2) {
    if (size_of(out.dtype) == 2) {
      Vector<uint16_t, 4> rounded;
      rounded.words[0] = round_pair<T>(acc.at[0], acc.at[1]);
      rounded.words[1] = round_pair<T>(acc.at[2], acc.at[3]);
      return put(static_cast<uint16_t*>(out.y), rounded);
    }
  }
  put(static_cast<AccType<T>*>(out.y), acc);
}

// A block's sums in shared memory, a row of Features per token, on their way from tensor-core fragments
// (one feature of two tokens per thread) to whole rows of y. The padding spreads a fragment over all banks.
template <typename Real, int Features>
struct AccTile {
  static constexpr int kPitch = Features + 4, kQuads = Features / 4;
  static constexpr int bytes(int tokens) { return tokens * kPitch * sizeof(Real); }

  Real* data;

  DEVICE Real& at(int token, int feature) const { return data[token * kPitch + feature]; }

  DEVICE Vector<Real, 4>& quad(int token, int feature) const {
    return reinterpret_cast<Vector<Real, 4>&>(at(token, feature));
  }

  // Takes this lane's part of the 16 x 8 fragment whose corner is at (feature, token). If `interleaved`, its
  // rows q and q + 8 are features 2q and 2q + 1, as decode_8bit.cuh loads them.
  DEVICE void put_fragment(int token, int feature, const Real* fragment, bool interleaved = false) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      at(token + lane % 4 * 2 + i % 2,
         feature + (interleaved ? lane / 4 * 2 + i / 2 : lane / 4 + i / 2 * 8)) = fragment[i];
  }

  // Adds a quad of `parts` tiles of `tokens` rows, which lie one after the other, in a fixed order.
  DEVICE Vector<Real, 4> sum_of_parts(int token, int feature, int tokens, int parts) const {
    Vector<Real, 4> acc = quad(token, feature);
#pragma unroll 4
    for (int part = 1; part < parts; ++part) {
      const Vector<Real, 4> more = quad(part * tokens + token, feature);
#pragma unroll
      for (int j = 0; j < 4; ++j) acc.at[j] += more.at[j];
    }
    return acc;
  }

  // The first of the four features that this thread finishes in every row. The block's size must be a
  // multiple of kQuads.
  DEVICE static int own_feature() { return threadIdx.x % kQuads * 4; }

  // The whole block adds `parts` tiles of `tokens` rows, which lie one after the other, in a fixed order,
  // and finishes them as the part of y[rows, n] whose corner is at (row, feature). `broken` is for the
  // thread's own features.
  template <typename T>
  DEVICE void finish_all(const Output& out, int64_t row, int feature, int n, int tokens, int parts,
                         unsigned broken) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < tokens * kQuads; i += blockDim.x) {
      const int token = i / kQuads, offset = i % kQuads * 4;
      finish<T>(out, row + token, feature + offset, n, sum_of_parts(token, offset, tokens, parts), broken);
    }
  }
};

}  // namespace jaxsparse
