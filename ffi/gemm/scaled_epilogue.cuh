// The epilogue for any dtypes: scales, bias, activation and one rounding.
#pragma once

#include "gemm/epilogue.cuh"

namespace jaxsparse {

// Finishes Rows segments of Count results. A segment lies along the contiguous axis of y and starts at
// `along`; segment r lies at across(r) on the other axis. Results from `end` on, or past the other axis, are
// dropped. Float result i of each segment becomes NaN if bit i of `broken` is set.
template <int Rows, int Count, typename S, typename Across>
DEVICE void finish_segments(const Output& out, const Extent& y, int matrix, int along, int end, Across across,
                            const S (&acc)[Rows * Count], unsigned broken) {
  using Real = std::conditional_t<std::is_integral_v<S>, float, S>;
  const int length = y.tokens_last ? y.tokens : y.features, height = y.tokens_last ? y.features : y.tokens;
  const int valid = end - along;
  if (valid <= 0) return;
  // What is loaded for a result that is dropped comes from the last that is not.
  const auto column = [&](int i) { return along + min(i, valid - 1); };
  const auto row = [&](int r) { return min(across(r), height - 1); };

  const auto put = [&](auto* data, auto element) {
    using E = std::remove_pointer_t<decltype(data)>;
    data += int64_t{matrix} * height * length + along;
    const auto each_segment = [&](auto aligned) {
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        if (across(r) < height) store<aligned>(data + int64_t{across(r)} * length, element(r), valid);
      }
    };
    const bool whole = valid >= Count && length % Count == 0 && is_aligned(data, alignof(Vector<E, Count>));
    whole&& Count > 1 ? each_segment(std::true_type()) : each_segment(std::false_type());
  };
  const auto put_as_they_are = [&](auto& results) {
    using E = std::remove_reference_t<decltype(results[0])>;
    put(static_cast<E*>(out.y), [&](int r) {
      Vector<E, Count> segment;
#pragma unroll
      for (int i = 0; i < Count; ++i) segment.at[i] = results[r * Count + i];
      return segment;
    });
  };
  // Applies fn(result, number), with a number from `read` for each token, or else for each feature.
  const auto apply = [&](auto& results, bool by_token, auto read, auto fn) {
    if (by_token == y.tokens_last) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const auto number = read(column(i));
#pragma unroll
        for (int r = 0; r < Rows; ++r) fn(results[r * Count + i], number);
      }
    } else {
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        const auto number = read(row(r));
#pragma unroll
        for (int i = 0; i < Count; ++i) fn(results[r * Count + i], number);
      }
    }
  };
  const auto add_bias = [&](auto& results) {
    using E = std::remove_reference_t<decltype(results[0])>;
    if (out.bias)
      apply(
          results, false, [&](int i) { return load_as<E>(out.bias, out.bias_dtype, i); },
          [](E& x, E b) { x += b; });
  };

  if constexpr (std::is_integral_v<S>) {
    if (out.dtype == DType::kI32) {
      S results[Rows * Count];
#pragma unroll
      for (int i = 0; i < Rows * Count; ++i) results[i] = acc[i];
      add_bias(results);
      return put_as_they_are(results);
    }
  }
  Real results[Rows * Count];
#pragma unroll
  for (int i = 0; i < Rows * Count; ++i) results[i] = broken >> i % Count & 1 ? NAN : Real(acc[i]);
  const auto scale = [&](const float* scales, bool by_token, int count) {
    if (scales)
      apply(
          results, by_token, [&](int i) { return scales[int64_t{matrix} * count + i]; },
          [](Real& x, float s) { x *= s; });
  };
  scale(out.x_scale, true, y.tokens);
  scale(out.scale, false, y.features);
  add_bias(results);
  activate(out.activation, results);
  if constexpr (sizeof(Real) == 4) {
    const auto put_rounded = [&](auto type) {
      put(static_cast<uint16_t*>(out.y), [&](int r) {
        Vector<uint16_t, Count> segment;
#pragma unroll
        for (int i = 0; i < Count; i += 2)
          segment.words[i / 2] =
              round_pair<decltype(type)>(results[r * Count + i], results[r * Count + min(i + 1, Count - 1)]);
        return segment;
      });
    };
    if (out.dtype == DType::kBF16) return put_rounded(bf16{});
    if (out.dtype == DType::kF16) return put_rounded(f16{});
  }
  put_as_they_are(results);
}

// The whole block adds `parts` tiles of `tokens` rows, which lie one after the other, in a fixed order, and
// finishes them as the part of y that starts at `at` and ends before feature `end`. y has features last.
template <typename S, int Features>
DEVICE void finish_tile(AccTile<S, Features> tile, const Output& out, const Extent& y, TileCoord at, int end,
                        int tokens, int parts, unsigned broken) {
#pragma unroll 1
  for (int i = threadIdx.x; i < tokens * tile.kQuads; i += blockDim.x) {
    const int token = i / tile.kQuads, offset = i % tile.kQuads * 4;
    const Vector<S, 4> acc = tile.sum_of_parts(token, offset, tokens, parts);
    finish_segments<1, 4>(
        out, {y.tokens, y.features}, at.matrix, at.feature + offset, end,
        [&](int) { return at.token + token; }, acc.at, broken);
  }
}

// The same for a tile that may be ragged, and begins at its first token. y has `n` features.
template <typename S, int Features>
DEVICE void finish_rows(AccTile<S, Features> tile, Output out, int n, RowTile at, int tokens, int parts,
                        unsigned broken) {
  if (out.scale) out.scale += int64_t{at.matrix - at.plane} * n;
  finish_tile(tile, out, {at.end, n}, {at.plane, at.token, at.feature}, n, tokens, parts, broken);
}

}  // namespace jaxsparse
