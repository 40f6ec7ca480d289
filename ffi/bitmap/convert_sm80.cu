// Expanding a bitmap matrix, and gathering its values out of a dense one. Both take any shape.
// A warp takes a tile, and a lane two columns of it. The tile's values pass through shared memory, so that
// both sides of the copy move whole lines of global memory.
#include "bitmap/cuda_kernels.h"
#include "bitmap/decode.cuh"
#include "common/copy.cuh"

namespace jaxsparse::bitmap {
namespace {

constexpr int kWarps = 4;

template <typename E>
constexpr int kBufferBytes = kTileEntries * sizeof(E) + 32;

template <typename E>
struct alignas(2 * sizeof(E)) Pair {
  E at[2];
};

template <typename E, bool Aligned>
class TileCopy {
  using Wide = std::conditional_t<sizeof(E) <= 4, uint32_t, E>;  // an entry in registers of its own
  static constexpr E kNan = E(~E(0));

 public:
  DEVICE TileCopy(const Convert& p, int matrix, int tile, char* buffer)
      : p_(p),
        matrix_(matrix),
        tile_(tile),
        lane_(threadIdx.x % 32),
        top_(tile % p.strip_tiles() * kTileRows),
        column_(tile / p.strip_tiles() * kStrip + 2 * lane_),
        offsets_(p.offsets_of(matrix)),
        dense_(static_cast<E*>(p.dense) + p.dense_offset(matrix) + int64_t{top_} * p.n + column_),
        buffer_(buffer) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int word = top_ / kWordRows + i;
      words_[i] = load<2, Aligned>(p.bits_of(matrix) + int64_t{word} * p.n + column_,
                                   word < p.words() ? p.n - column_ : 0)
                      .words[0];
    }
    span_ = p.span(offsets_[tile], offsets_[tile + 1], kTileEntries);
    broken_ends_ = p.is_broken(matrix);
  }

  DEVICE void expand() {
    const int64_t first = (p_.values_offset(matrix_) + span_.first) * sizeof(E), start = first & ~int64_t{15};
    const int bytes = span_.count > 0 ? first - start + span_.count * sizeof(E) : 0;
#pragma unroll 1
    for (int i = 16 * lane_; i < bytes; i += 16 * 32)
      copy_piece(buffer_ + i, static_cast<const char*>(p_.values) + start + i, bytes - i, Aligned);
    ptx::copy_commit();
    const bool sound = index();
    ptx::copy_wait<0>();
    __syncwarp();
    const E* const values = reinterpret_cast<const E*>(buffer_ + (first - start));
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      Pair<E> pair;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        pair.at[i] = !sound ? kNan : has(row, i) ? values[starts_[row / 16][i]++] : E(0);
      E* const to = dense_ + int64_t{row} * p_.n;
      if (top_ + row >= p_.k || column_ >= p_.n) continue;
      if (Aligned) *reinterpret_cast<Pair<E>*>(to) = pair;
      if (!Aligned) to[0] = pair.at[0];
      if (!Aligned && column_ + 1 < p_.n) to[1] = pair.at[1];
    }
  }

  DEVICE void gather() {
    Wide entries[kTileRows][2];
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      const E* const from = dense_ + int64_t{row} * p_.n;
      const int left = top_ + row < p_.k ? p_.n - column_ : 0;
      if constexpr (Aligned) {
        const Pair<E> pair = left > 0 ? *reinterpret_cast<const Pair<E>*>(from) : Pair<E>{};
        entries[row][0] = pair.at[0], entries[row][1] = pair.at[1];
      } else {
        entries[row][0] = left > 0 ? from[0] : E(0), entries[row][1] = left > 1 ? from[1] : E(0);
      }
    }
    const bool sound = index();
    E *const packed = reinterpret_cast<E*>(buffer_), *const values = static_cast<E*>(p_.values) +
                                                                     p_.values_offset(matrix_);
#pragma unroll
    for (int j = 0; j < 2 * kTileRows; ++j) {
      if (has(j / 2, j % 2)) packed[starts_[j / 32][j % 2]++] = E(entries[j / 2][j % 2]);
    }
    __syncwarp();
    // However the offsets wander between sound ends, the places between each two of them cover all values.
    const int64_t first = max(0, offsets_[tile_]), last = broken_ends_ ? 0 : min(p_.nse, offsets_[tile_ + 1]);
#pragma unroll 4
    for (int64_t i = first + lane_; i < last; i += 32) values[i] = sound ? packed[i - first] : kNan;
    // The tiles share the padding, which is everything if the ends are broken.
    const int64_t padding = broken_ends_ ? 0 : offsets_[p_.tiles()];
    for (int64_t i = padding + int64_t{tile_} * 32 + lane_; i < p_.nse; i += int64_t{p_.tiles()} * 32)
      values[i] = broken_ends_ ? kNan : E(0);
  }

 private:
  DEVICE bool has(int row, int i) const { return words_[row / 16] >> (16 * i + row % 16) & 1; }

  // Finds where the values of the lane's four words start. Returns whether the tile is sound.
  DEVICE bool index() {
    const TileScan scan(words_[0], words_[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) starts_[i / 2][i % 2] = scan.starts[i % 2] >> i / 2 * 16 & 0xFFFF;
    return !broken_ends_ && scan.count == span_.count;
  }

  const Convert& p_;
  const int matrix_, tile_, lane_, top_, column_;
  const int32_t* const offsets_;
  E* const dense_;  // at the lane's first entry
  char* const buffer_;
  uint32_t words_[2];
  int starts_[2][2];
  Span span_;
  bool broken_ends_;
};

// Warps that run together take tiles side by side, and so whole rows of the dense matrix.
template <typename E, bool Aligned, bool Expands>
__global__ void __launch_bounds__(32 * kWarps, Expands          ? 0
                                               : sizeof(E) <= 4 ? 4
                                                                : 2) bitmap_convert(const Convert p) {
  const int warp = threadIdx.x / 32, blocks = ceil_div(p.tiles(), kWarps);
  const int place = blockIdx.x % blocks * kWarps + warp;
  if (place >= p.tiles()) return;
  TileCopy<E, Aligned> copy(p, blockIdx.x / blocks, place % p.strips() * p.strip_tiles() + place / p.strips(),
                            ptx::shared_memory() + warp * kBufferBytes<E>);
  Expands ? copy.expand() : copy.gather();
}

template <typename E>
cudaError_t run(const Convert& p, cudaStream_t stream) {
  const bool aligned =
      p.n % 2 == 0 && is_aligned(p.dense, 16) && is_aligned(p.values, 16) && is_aligned(p.bits, 4);
  const auto kernel = p.expands
                          ? (aligned ? bitmap_convert<E, true, true> : bitmap_convert<E, false, true>)
                          : (aligned ? bitmap_convert<E, true, false> : bitmap_convert<E, false, false>);
  return launch(
      kernel,
      {stream, int64_t{p.matrices} * ceil_div(p.tiles(), kWarps), 32 * kWarps, kWarps * kBufferBytes<E>}, p);
}

}  // namespace

cudaError_t convert(const Convert& p, cudaStream_t stream) {
  if (p.element_size == 1) return run<uint8_t>(p, stream);
  return with_bits(p.element_size, [&](auto bits) { return run<decltype(bits)>(p, stream); });
}

}  // namespace jaxsparse::bitmap
