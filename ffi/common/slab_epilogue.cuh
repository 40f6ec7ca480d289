// From a warpgroup's sums to stored results, where wgmma's rows are features: scales, bias, activation and
// one rounding, for any dtypes and either order of y.
#pragma once

#include "common/epilogue.cuh"
#include "common/ptx_sm90.cuh"
#include "common/wgmma.cuh"

namespace jaxsparse {

// What each warpgroup needs of shared memory. It must start on 1024 bytes.
struct alignas(16) SlabScratch {
  char buffers[2][64 * 32 * 2];
  float x_scale[256], scale[128];
  uint32_t bias[128];  // the bits of an integer if y holds those, else of a float
};

// The part of y from `at` on: Slabs slabs of 64 features, by Tokens, of a product whose x has type T. Sum i
// of lane 4q + t belongs to token 8 (i / 4) + 2t + i % 2, and to row q + 8 (i / 2 % 2) of its warp's 16. If
// `paired`, rows q and q + 8 are features 2q and 2q + 1, as bytes.cuh loads them. Rows of a 16-bit y must
// start on 16 bytes.
template <typename T, int Slabs, int Tokens>
class SlabEpilogue {
  using S = Sum<T>;
  using Sums = S[Slabs][Tokens / 2];
  static constexpr int kChunks = Slabs * Tokens / 32;  // each is a slab's 32 tokens
  static_assert(Slabs <= 2 && Tokens % 32 == 0 && kChunks % 2 == 0);

 public:
  // `barrier` is the warpgroup's own.
  DEVICE SlabEpilogue(const Output& out, Extent y, Place at, SlabScratch& scratch, int barrier)
      : out_(out), y_(y), at_(at), scratch_(scratch), barrier_(barrier) {}

  // The commonest forms run with no branch, so that their chunks overlap.
  DEVICE void finish(const Sums& sums, bool paired) const {
    using Half = std::conditional_t<sizeof(T) == 2, T, bf16>;
    const bool common = out_.dtype == (std::is_same_v<T, f16> ? DType::kF16 : DType::kBF16) &&
                        !y_.tokens_last && out_.activation <= Activation::kRelu;
    if (common && !paired && !out_.scale && !out_.x_scale && !out_.bias &&
        out_.activation == Activation::kNone) {
      for_each_chunk([&](int i) { store_rounded<Half, false>(chunk_of(sums, i), i, /*paired=*/false); });
      return;
    }
    load_numbers();
    if (!common) return finish_any(sums, paired);
    const float floor = out_.activation == Activation::kRelu ? 0 : -INFINITY;
    with_flag(paired, [&](auto paired) {
      for_each_chunk([&](int i) {
        float results[16];
        scale(results, chunk_of(sums, i), i, paired);
#pragma unroll
        for (int j = 0; j < 16; ++j) results[j] = ptx::max_or_nan(results[j], floor);
        store_rounded<Half, false>(results, i, paired);
      });
    });
  }

 private:
  template <typename Fn>
  DEVICE static void for_each_chunk(Fn fn) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) fn(i);
  }

  DEVICE static const S* chunk_of(const Sums& sums, int i) { return sums[i % Slabs] + i / Slabs * 16; }

  // Too much code to unroll.
  DEVICE void finish_any(const Sums& sums, bool paired) const {
#pragma unroll 1
    for (int i = 0, bit = 1; i < kChunks; ++i, bit *= 2) {
      S chunk[16];
      for_each_chunk([&](int constant) {  // as registers need; a test of i would let the compiler index by it
        if (!(bit >> constant & 1)) return;
#pragma unroll
        for (int j = 0; j < 16; ++j) chunk[j] = chunk_of(sums, constant)[j];
        ptx::pin(chunk);
      });
      if (std::is_integral_v<S> && out_.dtype == DType::kI32) {
        uint32_t results[16];
#pragma unroll
        for (int j = 0; j < 16; ++j) results[j] = uint32_t(chunk[j]) + scratch_.bias[feature(i, j, paired)];
        store_wide(results, i, paired);
        continue;
      }
      float results[16];
      scale(results, chunk, i, paired);
      activate(out_.activation, results);
      if (out_.dtype == DType::kF32) {
        store_wide(results, i, paired);
        continue;
      }
      with_flag(y_.tokens_last, [&](auto tokens_last) {
        out_.dtype == DType::kBF16 ? store_rounded<bf16, tokens_last>(results, i, paired)
                                   : store_rounded<f16, tokens_last>(results, i, paired);
      });
    }
  }

  // Of the warp's row q + 8 half, in its slab.
  DEVICE int row_feature(int q, int half, bool paired) const {
    return thread_ / 32 * 16 + (paired ? 2 * q + half : q + 8 * half);
  }

  // Of this lane's sum j of chunk i, from the corner.
  DEVICE int feature(int i, int j, bool paired) const {
    return i % Slabs * 64 + row_feature(lane_ / 4, j / 2 % 2, paired);
  }
  DEVICE int token(int i, int j) const { return i / Slabs * 32 + j / 4 * 8 + lane_ % 4 * 2 + j % 2; }

  DEVICE void load_numbers() const {
    const int own = min(at_.feature + int(thread_), y_.features - 1);
    float x_scale[] = {1, 1}, scale = 1;
    uint32_t bias = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = min(at_.token + 128 * i + int(thread_), y_.tokens - 1);
      if (out_.x_scale) x_scale[i] = out_.x_scale[int64_t{at_.matrix} * y_.tokens + token];
    }
    if (out_.scale) scale = out_.scale[int64_t{at_.matrix} * y_.features + own];
    if (out_.bias) {
      bias = std::is_integral_v<S> && out_.dtype == DType::kI32
                 ? load_as<int32_t>(out_.bias, out_.bias_dtype, own)
                 : bit_cast<uint32_t>(load_as<float>(out_.bias, out_.bias_dtype, own));
    }
    scratch_.x_scale[thread_] = x_scale[0], scratch_.x_scale[128 + thread_] = x_scale[1];
    scratch_.scale[thread_] = scale, scratch_.bias[thread_] = bias;
    ptx::named_sync(barrier_, 128);
  }

  DEVICE void scale(float (&results)[16], const S* chunk, int i, bool paired) const {
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const int own = feature(i, j, paired);
      results[j] = chunk[j] * scratch_.x_scale[token(i, j)] * scratch_.scale[own] +
                   bit_cast<float>(scratch_.bias[own]);
    }
  }

  // Neighbouring lanes hold whole sectors of 32-bit results, so these need no detour through shared memory.
  template <typename E>
  DEVICE void store_wide(const E (&results)[16], int i, bool paired) const {
    const int64_t step = y_.tokens_last ? 1 : y_.features;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Place first = {at_.matrix, at_.token + token(i, 0), at_.feature + feature(i, 2 * half, paired)};
      const int tokens = first.feature < y_.features ? y_.tokens - first.token : 0;
      E* to = static_cast<E*>(out_.y) + y_.offset(first);
#pragma unroll
      for (int j = 0; j < 8; to += j++ % 2 ? 7 * step : step) {
        if (j / 2 * 8 + j % 2 < tokens) *to = results[j / 2 * 4 + half * 2 + j % 2];
      }
    }
    ptx::named_sync(barrier_, 128);  // before the next tile's numbers
  }

  // A buffer holds a chunk as y does. Each thread then takes 16 bytes from a row of each half of it.
  template <typename Y, bool TokensLast, typename E>
  DEVICE void store_rounded(const E* results, int i, bool paired) const {
    constexpr int kRow = TokensLast ? 64 : 128, kHalf = sizeof(SlabScratch::buffers[0]) / 2 / kRow;
    const char* buffer = scratch_.buffers[i % 2];
    const int given = TokensLast
                          ? row_feature(lane_ % 8, lane_ / 8 % 2, paired) * kRow + lane_ / 16 * 16
                          : (lane_ / 16 * 8 + lane_ % 8) * kRow + thread_ / 32 * 32 + lane_ / 8 % 2 * 16;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      uint32_t pairs[4];
#pragma unroll
      for (int e = 0; e < 4; ++e)
        pairs[e] = round_pair<Y>(results[8 * j + 2 * e], results[8 * j + 2 * e + 1]);
      const int offset =
          TokensLast ? ptx::swizzle(given + 32 * j, kRow) : ptx::swizzle(given) + 16 * j * kRow;
      ptx::store_matrices</*Transposed=*/!TokensLast>(ptx::shared_address(buffer) + offset, pairs);
    }
    ptx::named_sync(barrier_, 128);  // which also frees the other buffer

    const Extent y = {y_.tokens, y_.features, TokensLast};
    const int row = thread_ / (kRow / 16), column = thread_ % (kRow / 16) * 8;
    const Place first = {at_.matrix, at_.token + (TokensLast ? column : row),
                         at_.feature + (TokensLast ? row : column)};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const auto run = take(buffer + j * kHalf * kRow, row * kRow + 2 * column, kRow, paired && !TokensLast);
      const int token = i / Slabs * 32 + (TokensLast ? 0 : j * kHalf),
                feature = i % Slabs * 64 + (TokensLast ? j * kHalf : 0);
      ptx::store_if(token < y.tokens - first.token && feature < y.features - first.feature,
                    static_cast<Y*>(out_.y) + y.offset(first) + y.offset({0, token, feature}), run);
    }
  }

  // Sixteen bytes of a row. If `shuffled`, each 32 hold their even elements and then their odd ones.
  DEVICE static Vector<uint32_t, 4> take(const char* rows, int offset, int row_bytes, bool shuffled) {
    const auto from = [&](int byte) { return rows + ptx::swizzle(byte, row_bytes); };
    if (!shuffled) return *reinterpret_cast<const Vector<uint32_t, 4>*>(from(offset));
    const int evens = offset / 32 * 32 + offset % 32 / 2;
    const auto even = *reinterpret_cast<const Vector<uint32_t, 2>*>(from(evens)),
               odd = *reinterpret_cast<const Vector<uint32_t, 2>*>(from(evens + 16));
    Vector<uint32_t, 4> run;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      run.at[i] = __byte_perm(even.at[i / 2], odd.at[i / 2], i % 2 ? 0x7632 : 0x5410);
    return run;
  }

  const Output& out_;
  const Extent y_;
  const Place at_;
  SlabScratch& scratch_;
  const int barrier_;
  const unsigned thread_ = ptx::thread_here() % 128, lane_ = thread_ % 32;
};

}  // namespace jaxsparse
