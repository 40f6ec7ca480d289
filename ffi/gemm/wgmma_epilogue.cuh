// A warpgroup's epilogue, where wgmma's rows are features: scales, bias, activation and one rounding, for any
// dtypes and either order of y. 16-bit results leave through TMA, in the background.
#pragma once

#include "common/device.h"
#include "common/ptx_sm90.cuh"
#include "common/wgmma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/prefetch_numbers.cuh"
#include "gemm/row_stores.cuh"
#include "gemm/tile_scheduler.h"

namespace jaxsparse {

// Results are finished in chunks of 64 features by 32 tokens. A tile may end with half a chunk, unless y has
// its tokens last.
constexpr int kChunkBytes = 64 * 32 * 2;

struct WgmmaOutput : Output {
  Extent extent;
  CUtensorMap map;  // of a 16-bit y, whose rows must start on 16 bytes

  cudaError_t describe(const Output& out, int matrices, const Extent& y) {
    static_cast<Output&>(*this) = out, extent = y;
    if (size_of(dtype) > 2) return cudaSuccess;
    return y.tokens_last
               ? make_map(&map, {out.y, 2, matrices, y.features, y.tokens, y.features, y.tokens}, 64, 64)
               : make_map(&map, {out.y, 2, matrices, y.tokens, y.features, y.tokens, y.features}, 16);
  }
};

// What each warpgroup needs of shared memory. It must start on 1024 bytes.
template <int Buffers>
struct alignas(16) WgmmaScratch {
  char buffers[Buffers][kChunkBytes];
  float x_scale[256], scale[128];
  uint32_t bias[128];  // the bits of an integer if y holds those, else of a float
};

// Returns as many buffers, up to `most`, as two warpgroups can have in so many bytes.
constexpr int m_tile_buffers(int bytes, int most) {
  return std::min<int>(most, (bytes / 2 - sizeof(WgmmaScratch<1>)) / kChunkBytes + 1) / 2 * 2;
}

// The part of y from `at` on: MTiles wgmma M tiles of 64 features, by Tokens, of a product whose x has type
// T. Accumulator i of lane 4q + t belongs to token 8 (i / 4) + 2t + i % 2, and to row q + 8 (i / 2 % 2) of
// its warp's 16. If `interleaved`, rows q and q + 8 are features 2q and 2q + 1, as decode_8bit.cuh loads
// them.
template <typename T, int MTiles, int Tokens, int Buffers>
class WgmmaEpilogue {
  using S = AccType<T>;
  using Acc = S[MTiles][Tokens / 2];
  static constexpr int kChunks = MTiles * ceil_div(Tokens, 32),
                       kBatch = Buffers >= 4 ? 2 : 1;  // that leave together
  static_assert(MTiles <= 2 && Tokens % 16 == 0 && kChunks % 2 == 0 && Buffers >= 2 && Buffers % 2 == 0);

 public:
  // For a kernel that constructs this only after its main loop.
  DEVICE static void prefetch(const WgmmaOutput& out, RowTile at) {
    const int thread = ptx::thread_here() % 128, token = at.token + 2 * thread;
    prefetch_numbers(out, at.matrix, at.feature + thread, out.extent.features);
    if (out.x_scale && token < out.extent.tokens)
      ptx::prefetch_near(out.x_scale + int64_t{at.plane} * out.extent.tokens + token);
  }

  // Starts to load this thread's share of the scales and the bias. `barrier` is the warpgroup's own.
  DEVICE WgmmaEpilogue(const WgmmaOutput& out, RowTile at, WgmmaScratch<Buffers>& scratch, int barrier)
      : out_(out), at_(at), scratch_(scratch), barrier_(barrier) {
    const Extent& y = out.extent;
    const int thread = ptx::thread_here() % 128, own = min(at.feature + thread, y.features - 1);
#pragma unroll
    for (int i = 0; i < ceil_div(Tokens, 128); ++i) {
      const int token = min(at.token + 128 * i + thread, y.tokens - 1);
      if (out.x_scale) x_scale_[i] = out.x_scale[int64_t{at.plane} * y.tokens + token];
    }
    if (out.scale) scale_ = out.scale[int64_t{at.matrix} * y.features + own];
    if (out.bias) {
      bias_ = std::is_integral_v<S> && out.dtype == DType::kI32
                  ? load_as<int32_t>(out.bias, out.bias_dtype, own)
                  : bit_cast<uint32_t>(load_as<float>(out.bias, out.bias_dtype, own));
    }
  }

  // The commonest forms run with no branch, so that their chunks overlap. `broken` makes the feature with
  // this thread's number NaN. Unless `interleaved`, it must be the same in the whole warpgroup.
  DEVICE void finish(const Acc& acc, bool interleaved, bool broken) {
    using Half = std::conditional_t<sizeof(T) == 2, T, bf16>;
    thread_ = ptx::thread_here() % 128;
#pragma unroll
    for (int i = 0; i < ceil_div(Tokens, 128); ++i) scratch_.x_scale[128 * i + thread_] = x_scale_[i];
    scratch_.scale[thread_] = broken ? NAN : scale_, scratch_.bias[thread_] = bias_;
    drain();
    ptx::named_sync(barrier_, 128);

    const bool half = out_.dtype == (std::is_same_v<T, f16> ? DType::kF16 : DType::kBF16);
    const bool meets_others = kMayBeRagged<T> && meets_other_group(out_.extent, at_, Tokens);
    if (half && !meets_others && !interleaved && !broken && !out_.scale && !out_.x_scale && !out_.bias &&
        out_.activation == Activation::kNone) {
      return with_flag(out_.extent.tokens_last, [&](auto tokens_last) {
        for_each_chunk([&](int i) {
          store_rounded<Half, tokens_last, false>(chunk_of(acc, i).at, i, /*interleaved=*/false);
        });
      });
    }
    const bool relu = out_.activation == Activation::kRelu;
    if (!half || out_.extent.tokens_last || out_.activation > Activation::kRelu ||
        (meets_others && (relu || !interleaved)))
      return finish_any(acc, interleaved);
    const auto each = [&](auto interleaved, auto relu, auto meets_others) {
      for_each_chunk([&](int i) {
        float results[16];
        scale(results, chunk_of(acc, i).at, i, interleaved);
#pragma unroll
        for (int j = 0; j < 16 * relu; ++j) results[j] = ptx::max_or_nan(results[j], 0);
        store_rounded<Half, false, meets_others>(results, i, interleaved);
      });
    };
    if (meets_others) return each(std::true_type{}, std::false_type{}, std::true_type{});
    with_flag(interleaved, [&](auto interleaved) {
      with_flag(relu, [&](auto relu) { each(interleaved, relu, std::false_type{}); });
    });
  }

  // Waits until TMA has read the buffers, which must outlive that.
  DEVICE static void drain() {
    if (ptx::elect_one()) ptx::store_wait<0>();
  }

 private:
  template <typename Fn>
  DEVICE static void for_each_chunk(Fn fn) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) fn(i);
  }

  DEVICE static Vector<S, 16> chunk_of(const Acc& acc, int i) {
    Vector<S, 16> chunk = {};
#pragma unroll
    for (int j = 0; j < least(16, Tokens / 2 - i / MTiles * 16); ++j)
      chunk.at[j] = acc[i % MTiles][i / MTiles * 16 + j];
    return chunk;
  }

  // Too much code to unroll.
  DEVICE void finish_any(const Acc& acc, bool interleaved) const {
#pragma unroll 1
    for (int i = 0, bit = 1; i < kChunks; ++i, bit *= 2) {
      S chunk[16];
      for_each_chunk([&](int constant) {  // as registers need; a test of i would let the compiler index by it
        if (!(bit >> constant & 1)) return;
#pragma unroll
        for (int j = 0; j < 16; ++j) chunk[j] = chunk_of(acc, constant).at[j];
        ptx::pin(chunk);
      });
      if (std::is_integral_v<S> && out_.dtype == DType::kI32) {
        uint32_t results[16];
#pragma unroll
        for (int j = 0; j < 16; ++j)
          results[j] = uint32_t(chunk[j]) + scratch_.bias[feature(i, j, interleaved)];
        store_wide(results, i, interleaved);
        continue;
      }
      float results[16];
      scale(results, chunk, i, interleaved);
      activate(out_.activation, results);
      if (out_.dtype == DType::kF32) {
        store_wide(results, i, interleaved);
        continue;
      }
      with_flag(out_.extent.tokens_last, [&](auto tokens_last) {
        out_.dtype == DType::kBF16
            ? store_rounded<bf16, tokens_last, kMayBeRagged<T>>(results, i, interleaved)
            : store_rounded<f16, tokens_last, kMayBeRagged<T>>(results, i, interleaved);
      });
    }
  }

  // Returns the feature of the warp's row q + 8 half, within its M tile.
  DEVICE int row_feature(int q, int half, bool interleaved) const {
    return thread_ / 32 * 16 + (interleaved ? 2 * q + half : q + 8 * half);
  }

  // Returns the feature of this lane's accumulator j of chunk i, counted from the corner.
  DEVICE int feature(int i, int j, bool interleaved) const {
    return i % MTiles * 64 + row_feature(thread_ % 32 / 4, j / 2 % 2, interleaved);
  }
  DEVICE int token(int i, int j) const { return i / MTiles * 32 + j / 4 * 8 + thread_ % 4 * 2 + j % 2; }

  DEVICE void scale(float (&results)[16], const S* chunk, int i, bool interleaved) const {
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const int own = feature(i, j, interleaved);
      results[j] = chunk[j] * scratch_.x_scale[token(i, j)] * scratch_.scale[own] +
                   bit_cast<float>(scratch_.bias[own]);
    }
  }

  // Neighbouring lanes hold whole sectors of 32-bit results, so these need no detour through shared memory.
  template <typename E>
  DEVICE void store_wide(const E (&results)[16], int i, bool interleaved) const {
    const Extent& y = out_.extent;
    const int64_t step = y.tokens_last ? 1 : y.features;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const TileCoord first = {at_.plane, at_.token + token(i, 0),
                               at_.feature + feature(i, 2 * half, interleaved)};
      const int tokens = first.feature < y.features ? min(at_.end - first.token, Tokens - token(i, 0)) : 0;
      E* to = static_cast<E*>(out_.y) + y.offset(first);
#pragma unroll
      for (int j = 0; j < 8; to += j++ % 2 ? 7 * step : step) {
        if (j / 2 * 8 + j % 2 < tokens && first.token + j / 2 * 8 + j % 2 >= at_.begin)
          *to = results[j / 2 * 4 + half * 2 + j % 2];
      }
    }
    ptx::named_sync(barrier_, 128);  // before the next tile's numbers
  }

  // A buffer holds a chunk as y does, in swizzled rows.
  template <typename Y, bool TokensLast, bool MayMeetOthers, typename E>
  DEVICE void store_rounded(const E* results, int i, bool interleaved) const {
    char* const buffer = scratch_.buffers[i % Buffers];
    const int lane = thread_ % 32;
    if (interleaved && !TokensLast) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int offset =
            ptx::swizzle(token(0, j % 2) * 128 + 2 * feature(0, 0, interleaved)) + j / 2 * 8 * 128;
        const E* pair = results + j / 2 * 4 + j % 2;
        *reinterpret_cast<uint32_t*>(buffer + offset) = round_pair<Y>(pair[0], pair[2]);
      }
    } else {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        uint32_t pairs[4];
#pragma unroll
        for (int e = 0; e < 4; ++e)
          pairs[e] = round_pair<Y>(results[8 * j + 2 * e], results[8 * j + 2 * e + 1]);
        const int offset =
            TokensLast
                ? ptx::swizzle(
                      row_feature(lane % 8, lane / 8 % 2, interleaved) * 64 + lane / 16 * 16 + 32 * j, 64)
                : ptx::swizzle((lane / 16 * 8 + lane % 8) * 128 + thread_ / 32 * 32 + lane / 8 % 2 * 16) +
                      j * 16 * 128;
        ptx::store_matrices</*Transposed=*/!TokensLast>(ptx::shared_address(buffer) + offset, pairs);
      }
    }
    if (i % kBatch == kBatch - 1) send<TokensLast, MayMeetOthers>(i + 1 - kBatch);
  }

  // The batch of chunks from `first` on. The barrier also says that the next batch's buffers are free. Each
  // warp sends half a chunk, or every other warp a whole one if tokens come last.
  template <bool TokensLast, bool MayMeetOthers>
  DEVICE void send(int first) const {
    ptx::async_fence();
    if (first + kBatch >= Buffers && first + kBatch < kChunks && ptx::elect_one())
      ptx::store_wait<Buffers / kBatch - 2>();
    ptx::named_sync(barrier_, 128);
    const int warp = __shfl_sync(~0u, thread_ / 32, 0), i = first + warp / 2, half = warp % 2;
    const int skip = i / MTiles * 32 + half * 16, token = at_.token + skip,
              feature = at_.feature + i % MTiles * 64;
    if (warp >= 2 * kBatch || (TokensLast && half)) return;
    const uint32_t box = ptx::shared_address(scratch_.buffers[first % Buffers]) + warp * (kChunkBytes / 2);
    RowTile own = at_;
    own.token = token, own.feature = feature;
    const bool sends =
        skip < Tokens &&
        (TokensLast ? token < at_.end : leave_to_tma<MayMeetOthers>(out_, out_.extent, own, box));
    if (!ptx::elect_one()) return;
    if (sends)
      ptx::store_box(out_.map, {TokensLast ? token : feature, TokensLast ? feature : token, at_.plane}, box);
    ptx::store_commit();
  }

  const WgmmaOutput& out_;
  const RowTile at_;
  WgmmaScratch<Buffers>& scratch_;
  const int barrier_;
  unsigned thread_;
  float x_scale_[2] = {1, 1}, scale_ = 1;
  uint32_t bias_ = 0;
};

}  // namespace jaxsparse
