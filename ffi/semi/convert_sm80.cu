// Pack, gather and expand: one pass over the dense matrix and one over the stored one. Takes any shape.
// A thread owns one word of codes (16 rows) of a few neighbouring features.
#include "common/elements.cuh"
#include "semi/cuda_kernels.h"

namespace jaxsparse::semi {
namespace {

constexpr int kThreads = 256;

template <typename Bits>
constexpr int kWidth = sizeof(Bits) == 8 ? 2 : 4;

template <typename Bits, Conversion Kind, bool Aligned>
__global__ void __launch_bounds__(kThreads) semi_convert(const Convert p) {
  constexpr int kCount = kWidth<Bits>;
  using Row = Vector<Bits, kCount>;
  const int across = ceil_div(p.n, kCount);
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, line = index / across, n = p.n;
  if (line >= int64_t{p.matrices} * p.words()) return;
  const int matrix = line / p.words(), word = line % p.words(), feature = index % across * kCount;
  const int features = p.n - feature, dense_rows = p.k - 16 * word, live_rows = p.live_rows() - 8 * word;
  Bits* dense = static_cast<Bits*>(p.dense) + p.dense_offset(matrix) + 16 * word * n + feature;
  Bits* values = static_cast<Bits*>(p.values) + p.values_offset(matrix) + 8 * word * n + feature;
  uint16_t* meta = p.meta + p.meta_offset(matrix) + word * n + feature;

  Vector<uint16_t, kCount> codes = {};
  if constexpr (Kind != Conversion::kPack) codes = load<kCount, Aligned>(meta, features);
  if constexpr (Kind == Conversion::kExpand) {
    Row stored[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      stored[i] = load<kCount, Aligned>(values + i * n, i < live_rows ? features : 0);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      Row row;
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        row.at[j] =
            entry(stored[i / 4 * 2].at[j], stored[i / 4 * 2 + 1].at[j], codes.at[j] >> i / 4 * 4, i % 4);
      }
      store<Aligned>(dense + i * n, row, i < dense_rows ? features : 0);
    }
  } else {
    Row rows[16];
#pragma unroll
    for (int i = 0; i < 16; ++i)
      rows[i] = load<kCount, Aligned>(dense + i * n, i < dense_rows ? features : 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Row* group = rows + i / 2 * 4;
      Row stored;
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const Bits a = group[0].at[j], b = group[1].at[j], c = group[2].at[j], d = group[3].at[j];
        if (Kind == Conversion::kPack && i % 2 == 0) codes.at[j] |= largest_two(a, b, c, d) << 2 * i;
        stored.at[j] = i < live_rows ? pick(a, b, c, d, position(codes.at[j], i)) : 0;
      }
      store<Aligned>(values + i * n, stored, features);
    }
    if constexpr (Kind == Conversion::kPack) store<Aligned>(meta, codes, features);
  }
}

template <typename Bits, Conversion Kind>
cudaError_t run(const Convert& p, cudaStream_t stream) {
  const bool aligned =
      p.n % kWidth<Bits> == 0 && is_aligned(p.dense, 16) && is_aligned(p.values, 16) && is_aligned(p.meta, 8);
  const int64_t threads = int64_t{p.matrices} * p.words() * ceil_div(p.n, kWidth<Bits>);
  return launch(aligned ? semi_convert<Bits, Kind, true> : semi_convert<Bits, Kind, false>,
                {stream, ceil_div(threads, kThreads), kThreads}, p);
}

}  // namespace

cudaError_t convert(const Convert& p, cudaStream_t stream) {
  return with_bits(p.element_size, [&](auto bits) {
    using Bits = decltype(bits);
    if (p.conversion == Conversion::kPack) return run<Bits, Conversion::kPack>(p, stream);
    if (p.conversion == Conversion::kGather) return run<Bits, Conversion::kGather>(p, stream);
    return run<Bits, Conversion::kExpand>(p, stream);
  });
}

}  // namespace jaxsparse::semi
