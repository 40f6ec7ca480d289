// Both block products without tensor cores, for any dtype, block shape and orientation.
// A block of threads owns a tile of the result. It gathers a stage of both operands into shared memory,
// widened, and each thread multiplies 4 x 4 results. Where a small tile leaves threads over, they split the
// stage's k.
#include <algorithm>

#include "block/cuda_kernels.h"
#include "common/ptx_sm80.cuh"
#include "gemm/scaled_epilogue.cuh"

namespace jaxsparse::block {
namespace {

constexpr int kThreads = 256, kAccBytes = 32 * 1024;

// acc[rows, columns] += a[k, rows].T @ b[k, columns]. The sizes are powers of two, given as logarithms.
struct Tile {
  int rows, columns, block_k;

  Tile(int height, int width, int acc_size) : rows(2), columns(2), block_k(8) {
    while (1 << columns < std::min(width, 64)) ++columns;
    while (1 << rows < std::min(height, 128) && rows + columns < 12) ++rows;
    while (((pitch(rows) + pitch(columns)) << block_k) * acc_size > kAccBytes) --block_k;
  }

  HOST_DEVICE static int pitch(int side) { return (1 << side) + 4; }  // padded against bank conflicts
};

template <typename S>
class Multiplier {
 public:
  DEVICE explicit Multiplier(const Tile& tile)
      : tile_(tile),
        a_(reinterpret_cast<S*>(ptx::shared_memory())),
        b_(a_ + (Tile::pitch(tile.rows) << tile.block_k)),
        column_(4 * threadIdx.x % (1 << tile.columns)),
        row_((4 * threadIdx.x >> tile.columns) * 4 % (1 << tile.rows)),
        part_(16 * threadIdx.x >> (tile.rows + tile.columns)),
        parts_(16 * kThreads >> (tile.rows + tile.columns)) {}

  // The whole block calls this. read_a(d, row) and read_b(d, column) give the operands, up to `block_k`. Each
  // flag says whether that operand is k-major.
  template <typename ReadA, typename ReadB>
  DEVICE void add(int block_k, bool a_k_major, ReadA read_a, bool b_k_major, ReadB read_b) {
    gather(a_, tile_.rows, block_k, a_k_major, read_a);
    gather(b_, tile_.columns, block_k, b_k_major, read_b);
    __syncthreads();
#pragma unroll 4
    for (int d = part_; d < block_k; d += parts_) {
      const auto a = *reinterpret_cast<const Vector<S, 4>*>(a_ + d * Tile::pitch(tile_.rows) + row_);
      const auto b = *reinterpret_cast<const Vector<S, 4>*>(b_ + d * Tile::pitch(tile_.columns) + column_);
#pragma unroll
      for (int i = 0; i < 16; ++i) acc_[i / 4].at[i % 4] += a.at[i / 4] * b.at[i % 4];
    }
    __syncthreads();
  }

  // The whole block calls this. It adds the parts in a fixed order, and calls put(row, column, sum) on each
  // result.
  template <typename Put>
  DEVICE void finish(bool along_rows, Put put) const {
    const int size = 1 << (tile_.rows + tile_.columns);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      *reinterpret_cast<Vector<S, 4>*>(a_ + part_ * size + ((row_ + i) << tile_.columns) + column_) = acc_[i];
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < size; i += kThreads) {
      const int row = along_rows ? i % (1 << tile_.rows) : i >> tile_.columns;
      const int column = along_rows ? i >> tile_.rows : i % (1 << tile_.columns);
      S sum = 0;
      for (int part = 0; part < parts_; ++part) sum += a_[part * size + (row << tile_.columns) + column];
      put(row, column, sum);
    }
  }

 private:
  template <typename Read>
  DEVICE void gather(S* to, int side, int block_k, bool k_major, Read read) const {
#pragma unroll 4
    for (int i = threadIdx.x; i < 1 << (side + tile_.block_k); i += kThreads) {
      const int d = k_major ? i % (1 << tile_.block_k) : i >> side,
                at = k_major ? i >> tile_.block_k : i % (1 << side);
      if (d < block_k) to[d * Tile::pitch(side) + at] = read(d, at);
    }
  }

  const Tile tile_;
  S *const a_, *const b_;
  const int column_, row_, part_, parts_;
  Vector<S, 4> acc_[4] = {};
};

struct GeneralMatmul : Matmul {
  Tile tile;
  Divisor down, across;  // tiles in a block column
};

// Where one index of k in a stage lies. The blocks of a column follow each other without gaps, however small.
struct Source {
  int value, input;  // the offset in the matrix's values, and the feature of x or -1 for overhang
};

template <typename S>
__global__ void __launch_bounds__(kThreads, 2) block_matmul_general(const GeneralMatmul p) {
  Source* const sources = reinterpret_cast<Source*>(ptx::shared_memory() + kAccBytes);
  const int strip = blockIdx.x / p.down, line = strip / p.across, column = line % p.walk.lines;
  const int offset = strip % p.across << p.tile.columns, features = p.live_width(column) - offset;
  const TileCoord at = {line / p.walk.lines, blockIdx.x % p.down << p.tile.rows, column * p.width + offset};
  if (features <= 0) return;
  const int first = p.walk.start(at.matrix, column),
            total = max(0, p.walk.start(at.matrix, column + 1) - first) * p.block_k;
  const bool broken = p.walk.broken(at.matrix);
  const int along_width = p.k_last ? p.block_k : 1, k_major = p.k_last ? 1 : p.width;

  Multiplier<S> multiplier(p.tile);
  for (int done = 0; done < total; done += 1 << p.tile.block_k) {
    const int block_k = min(1 << p.tile.block_k, total - done);
    if (threadIdx.x < block_k) {
      const int i = first + (done + threadIdx.x) / p.block_k, d = (done + threadIdx.x) % p.block_k,
                row = p.walk.crossing(at.matrix, i);
      sources[threadIdx.x] = {
          int(p.block_offset(0, p.walk.stored(at.matrix, i))) + d * k_major + offset * along_width,
          d < p.live_k(row) ? row * p.block_k + d : -1};
    }
    __syncthreads();
    multiplier.add(
        block_k, !p.x_tokens_last,
        [&](int d, int token) {
          const bool live = sources[d].input >= 0 && at.token + token < p.m;
          return live ? load_as<S>(p.x, p.dtype,
                                   p.x_extent().offset({at.matrix, at.token + token, sources[d].input}))
                      : 0;
        },
        p.k_last,
        [&](int d, int feature) {
          const int64_t i = p.block_offset(at.matrix, 0) + sources[d].value + int64_t{feature} * along_width;
          return sources[d].input >= 0 && feature < features ? load_as<S>(p.values, p.values_dtype, i) : 0;
        });
  }
  multiplier.finish(p.y_tokens_last, [&](int token, int feature, S sum) {
    if (feature >= features || at.token + token >= p.m) return;
    const int along = p.y_tokens_last ? at.token + token : at.feature + feature;
    const int across = p.y_tokens_last ? at.feature + feature : at.token + token;
    finish_segments<1, 1, S>(
        p.out, p.y_extent(), at.matrix, along, along + 1, [&](int) { return across; }, {sum}, broken);
  });
}

struct GeneralSampled : Sampled {
  Tile tile;
  Divisor across, tiles;  // of a block
};

template <typename S>
__global__ void __launch_bounds__(kThreads, 2) block_sampled_general(const GeneralSampled p) {
  const int number = blockIdx.x / p.tiles, matrix = number / p.walk.blocks;
  const int top = blockIdx.x % p.tiles / p.across << p.tile.rows,
            left = blockIdx.x % p.tiles % p.across << p.tile.columns;
  const Sampled::Block block = p.block(matrix, number % p.walk.blocks);
  const int rows = block.rows - top, columns = block.columns - left;

  Multiplier<S> multiplier(p.tile);
  for (int token = 0; token < p.m && rows > 0 && columns > 0; token += 1 << p.tile.block_k) {
    const auto reader = [&](const void* data, Extent extent, int first, int count) {
      return [=, &p](int d, int i) {
        return i < count ? load_as<S>(data, p.dtype, extent.offset({matrix, token + d, first + i})) : 0;
      };
    };
    multiplier.add(min(1 << p.tile.block_k, p.m - token), p.a_tokens_last,
                   reader(p.a, p.a_extent(), block.row + top, rows), p.b_tokens_last,
                   reader(p.b, p.b_extent(), block.column + left, columns));
  }
  const Output out = p.output(block);
  multiplier.finish(false, [&](int row, int column, S sum) {
    finish_segments<1, 1, S>(
        out, {p.height, p.width}, 0, left + column, p.width, [&](int) { return top + row; },
        {row < rows && column < columns ? sum : 0}, block.broken);
  });
}

template <typename Fn>
cudaError_t with_acc(DType dtype, Fn fn) {
  return dtype == DType::kI8 ? fn(int32_t{}) : dtype == DType::kF64 ? fn(double{}) : fn(float{});
}

}  // namespace

cudaError_t matmul_general(const Matmul& matmul, cudaStream_t stream) {
  return with_acc(matmul.dtype, [&](auto sum) {
    const int width = std::min(matmul.width, matmul.n);
    const Tile tile(matmul.m, width, sizeof sum);
    const GeneralMatmul p = {matmul, tile, Divisor(ceil_div(matmul.m, 1 << tile.rows)),
                             Divisor(ceil_div(width, 1 << tile.columns))};
    const int64_t blocks = int64_t{p.matrices} * p.walk.lines * p.across.value * p.down.value;
    return launch(block_matmul_general<decltype(sum)>,
                  {stream, blocks, kThreads, kAccBytes + kThreads * int{sizeof(Source)}}, p);
  });
}

cudaError_t sampled_general(const Sampled& sampled, cudaStream_t stream) {
  return with_acc(sampled.dtype, [&](auto sum) {
    const Tile tile(sampled.height, sampled.width, sizeof sum);
    const int across = ceil_div(sampled.width, 1 << tile.columns),
              tiles = across * ceil_div(sampled.height, 1 << tile.rows);
    const GeneralSampled p = {sampled, tile, Divisor(across), Divisor(tiles)};
    return launch(block_sampled_general<decltype(sum)>,
                  {stream, int64_t{p.matrices} * p.walk.blocks * tiles, kThreads, kAccBytes}, p);
  });
}

}  // namespace jaxsparse::block
