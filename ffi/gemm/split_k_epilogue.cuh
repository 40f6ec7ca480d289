// The end of a split-k kernel. The partial sums of a cluster meet in shared memory, in a fixed order, and
// each block finishes some of the tile's tokens: scales, bias, activation and one rounding. y has features
// last.
#pragma once

#include "common/device.h"
#include "common/ptx_sm90.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/prefetch_numbers.cuh"

namespace jaxsparse {

// A thread finishes the same four features of every token that it takes, and kItems tokens at a time.
template <typename S, int Features, int Tokens, int Threads>
class SplitKEpilogue {
  using Sums = AccTile<S, Features>;
  static constexpr int kRows = Threads / Sums::kQuads;  // the tokens that the block covers at once
  // Remote loads are slow, so a thread starts kItems of them in each of kSources blocks before it uses any.
  static constexpr int kItems = Tokens > 3 * kRows ? 4 : 1, kSources = kItems > 1 ? 2 : kMaxCluster - 1;
  static_assert(Threads % Sums::kQuads == 0);

 public:
  // `at` is the tile's corner. `broken` has a bit for each of the thread's features that must become NaN.
  DEVICE SplitKEpilogue(const Output& out, const Extent& y, RowTile at, unsigned broken)
      : out_(out), y_(y), at_(at) {
    at_.feature += Sums::own_feature();
    if (out.scale) {
#pragma unroll
      for (int i = 0; i < 4; ++i) scale_[i] = out.scale[int64_t{at.matrix} * y.features + feature(i)];
    }
    if (__builtin_expect(out.bias != nullptr, 0)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bias_[i] = integers() ? load_as<int32_t>(out.bias, out.bias_dtype, feature(i))
                              : bit_cast<uint32_t>(load_as<float>(out.bias, out.bias_dtype, feature(i)));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scale_[i] = broken >> i & 1 ? NAN : scale_[i];
  }

  // Every thread of the cluster calls this, once it has put its fragments into `sums`.
  DEVICE void finish(Sums sums, int part, const Divisor& split_k) const {
    const int parts = split_k.value, skipped = at_.begin - at_.token,
              tokens = min(Tokens, at_.end - at_.token) - skipped;
    const int first = skipped + tokens * part / split_k, last = skipped + tokens * (part + 1) / split_k;
    parts > 1 ? ptx::cluster_sync_shared() : __syncthreads();
#pragma unroll 1
    for (int token = first + threadIdx.x / Sums::kQuads; token < last; token += kItems * kRows) {
      const Vector<S, 4>* const own = &sums.quad(token, Sums::own_feature());
      const int count = kItems > 1 ? ceil_div(last - token, kRows) : 1;
      Vector<S, 4> total[kItems] = {};
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (i < count) total[i] = own[i * kItemQuads];
      }
      // Each block starts with the one after itself, which spreads the loads over the cluster.
#pragma unroll 1
      for (int distance = 1; distance < parts; distance += kSources)
        add_remote(total, ptx::shared_address(own), count, part, distance, parts);
      store_items(total, at_.token + token, count);
    }
    if (parts > 1) ptx::cluster_sync();  // shared memory goes with its block
  }

 private:
  static constexpr int kItemQuads = kRows * Sums::kPitch / 4;  // between a thread's tokens

  DEVICE bool integers() const { return std::is_integral_v<S> && out_.dtype == DType::kI32; }
  DEVICE int feature(int i) const { return min(at_.feature + i, y_.features - 1); }

  DEVICE static void add_remote(Vector<S, 4> (&total)[kItems], uint32_t own, int count, int part,
                                int distance, int parts) {
    Vector<float, 4> loaded[kSources][kItems] = {};
#pragma unroll
    for (int s = 0; s < kSources; ++s) {
      if (distance + s >= parts) break;
      const int source = part + distance + s;
      const uint32_t from = ptx::in_block(own, source < parts ? source : source - parts);
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (i < count) loaded[s][i] = ptx::load_remote(from + 16 * i * kItemQuads);
      }
    }
#pragma unroll
    for (int s = 0; s < kSources; ++s) {
#pragma unroll
      for (int j = 0; j < 4 * kItems; ++j) total[j / 4].at[j % 4] += bit_cast<S>(loaded[s][j / 4].at[j % 4]);
    }
  }

  DEVICE void store_items(Vector<S, 4> (&total)[kItems], int token, int count) const {
    if (integers()) {
      return put<uint32_t>(token, count, [&](int i, Vector<uint32_t, 4>& quad) {
#pragma unroll
        for (int j = 0; j < 4; ++j) quad.at[j] = uint32_t(total[i].at[j]) + bias_[j];
      });
    }
    float results[4 * kItems];
#pragma unroll
    for (int j = 0; j < 4 * kItems; ++j) results[j] = total[j / 4].at[j % 4];
    if (__builtin_expect(out_.x_scale != nullptr, 0)) {
#pragma unroll
      for (int j = 0; j < 4 * kItems; ++j)
        results[j] *=
            out_.x_scale[int64_t{at_.plane} * y_.tokens + min(token + j / 4 * kRows, y_.tokens - 1)];
    }
#pragma unroll
    for (int j = 0; j < 4 * kItems; ++j)
      results[j] = results[j] * scale_[j % 4] + bit_cast<float>(bias_[j % 4]);
    if (__builtin_expect(out_.activation != Activation::kNone, 0)) activate(out_.activation, results);
    if (__builtin_expect(out_.dtype == DType::kF32, 0)) {
      return put<float>(token, count, [&](int i, Vector<float, 4>& quad) {
#pragma unroll
        for (int j = 0; j < 4; ++j) quad.at[j] = results[4 * i + j];
      });
    }
    put<uint16_t>(token, count, [&](int i, Vector<uint16_t, 4>& quad) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float low = results[4 * i + 2 * j], high = results[4 * i + 2 * j + 1];
        quad.words[j] = out_.dtype == DType::kBF16 ? round_pair<bf16>(low, high) : round_pair<f16>(low, high);
      }
    });
  }

  // Stores `count` items, each of which fill(i, quad) makes.
  template <typename E, typename Fill>
  DEVICE void put(int token, int count, Fill fill) const {
    E* const to = static_cast<E*>(out_.y) + y_.offset({at_.plane, token, at_.feature});
    const auto each = [&](auto aligned) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        Vector<E, 4> quad;
        fill(i, quad);
        if (i < count) store<aligned>(to + int64_t{i} * kRows * y_.features, quad, y_.features - at_.feature);
      }
    };
    if (__builtin_expect(y_.features % 4 == 0 && is_aligned(out_.y, 16), 1)) return each(std::true_type());
    each(std::false_type());
  }

  const Output& out_;
  const Extent y_;
  RowTile at_;  // with the thread's own feature
  float scale_[4] = {1, 1, 1, 1};
  uint32_t bias_[4] = {};  // the bits of an integer if y holds those, else of a float
};

}  // namespace jaxsparse
