// Pack, gather and expand: one pass over the dense matrix and one over the stored one. Takes any shape.
// A thread owns one word of codes (16 rows) of 16 bytes' worth of neighbouring features. It moves 32 bits at
// a time under masks, so two 16-bit features cost what one would.
#include "common/elements.cuh"
#include "semi/cuda_kernels.h"
#include "semi/sample.cuh"

namespace jaxsparse::semi {
namespace {

constexpr int kThreads = 128;

template <typename Bits>
struct Columns {
  static constexpr int kCount = 16 / sizeof(Bits);
  using Row = Vector<Bits, kCount>;

  Vector<uint16_t, kCount> codes = {};
  Row nans = {};  // all ones in each feature whose pattern is broken

  // Over word j of a row: all ones in each feature that has this bit of its codes set.
  DEVICE uint32_t mask(int j, int bit) const {
    if constexpr (sizeof(Bits) == 2) return (codes.words[j] >> bit & 0x10001) * 0xFFFF;
    return -(codes.at[4 * j / sizeof(Bits)] >> bit & 1);
  }

  // Likewise where stored row `row` belongs at position `at` of its group.
  DEVICE uint32_t lies_at(int j, int row, int at) const {
    const uint32_t low = mask(j, 2 * row), high = mask(j, 2 * row + 1);
    return (at & 1 ? low : ~low) & (at & 2 ? high : ~high);
  }

  DEVICE Row dense_row(const Row (&stored)[8], int i) const {
    Row row;
    const int first = i / 4 * 2;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      row.words[j] = nans.words[j] | stored[first].words[j] & lies_at(j, first, i % 4) |
                     stored[first + 1].words[j] & lies_at(j, first + 1, i % 4);
    }
    return row;
  }

  DEVICE Row stored_row(const Row (&dense)[16], int i) const {
    Row row = nans;
#pragma unroll
    for (int j = 0; j < 16; ++j)
      row.words[j / 4] |= dense[i / 2 * 4 + j % 4].words[j / 4] & lies_at(j / 4, i, j % 4);
    return row;
  }

  DEVICE void choose(const Row (&dense)[16]) {
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        codes.at[j] |= largest_two(dense[i].at[j], dense[i + 1].at[j], dense[i + 2].at[j], dense[i + 3].at[j])
                       << i;
      }
    }
  }
};

struct GridConvert : Convert {
  Divisor across, down;  // blocks in a row of words, and such rows in a matrix
};

template <typename Bits, Conversion Kind, bool Aligned>
__global__ void __launch_bounds__(kThreads) semi_convert(const GridConvert p) {
  constexpr int kCount = Columns<Bits>::kCount;
  using Row = typename Columns<Bits>::Row;
  const int line = blockIdx.x / p.across, matrix = line / p.down, word = line % p.down;
  const int feature = (blockIdx.x % p.across * kThreads + threadIdx.x) * kCount, features = p.n - feature;
  if (features <= 0) return;
  const int dense_rows = p.k - 16 * word, live_rows = p.live_rows() - 8 * word;
  const int64_t n = p.n;
  Bits* dense = static_cast<Bits*>(p.dense) + p.dense_offset(matrix) + 16 * word * n + feature;
  Bits* values = static_cast<Bits*>(p.values) + p.values_offset(matrix) + 8 * word * n + feature;
  uint16_t* meta = p.meta + p.meta_offset(matrix) + word * n + feature;

  Columns<Bits> columns;
  if constexpr (Kind != Conversion::kPack) {
    columns.codes = load<kCount, Aligned>(meta, features);
    const unsigned broken = ColumnSample<kCount, Aligned>(p, matrix, feature).broken();
#pragma unroll
    for (int j = 0; j < kCount; ++j) columns.nans.at[j] = -Bits(broken >> j & 1);
  }
  if constexpr (Kind == Conversion::kExpand) {
    Row stored[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      stored[i] = load<kCount, Aligned>(values + i * n, i < live_rows ? features : 0);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      store<Aligned>(dense + i * n, columns.dense_row(stored, i), i < dense_rows ? features : 0);
  } else {
    Row rows[16];
#pragma unroll
    for (int i = 0; i < 16; ++i)
      rows[i] = load<kCount, Aligned>(dense + i * n, i < dense_rows ? features : 0);
    if constexpr (Kind == Conversion::kPack) {
      columns.choose(rows);
      store<Aligned>(meta, columns.codes, features);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      store<Aligned>(values + i * n, i < live_rows ? columns.stored_row(rows, i) : Row{}, features);
  }
}

template <typename Bits, Conversion Kind>
cudaError_t run(const Convert& convert, cudaStream_t stream) {
  constexpr int kCount = Columns<Bits>::kCount;
  const GridConvert p = {convert, Divisor(ceil_div(convert.n, kThreads * kCount)), Divisor(convert.words())};
  const bool aligned = p.n % kCount == 0 && is_aligned(p.dense, 16) && is_aligned(p.values, 16) &&
                       is_aligned(p.meta, 2 * kCount);
  return launch(aligned ? semi_convert<Bits, Kind, true> : semi_convert<Bits, Kind, false>,
                {stream, int64_t{p.matrices} * p.down.value * p.across.value, kThreads}, p);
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
