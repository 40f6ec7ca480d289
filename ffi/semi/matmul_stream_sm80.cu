// The portable 2:4 product for few tokens, where reading the weights is all the cost. Takes any shape.
// A block owns a narrow strip of features and its warps split k. Weights go from global memory straight into
// mma.sp fragments, so registers hold the loads in flight and no warp waits for another. Only x passes
// through shared memory, in a buffer that each warp has to itself.
//
// That works because a fragment's rows may be any features. Lane 4q + t loads Width neighbouring features
// from Width * q on, and makes features 2j and 2j + 1 of those the rows q and q + 8 of fragment j. The codes
// of the two then arrive as the very register that the tensor core asks for.
#include <algorithm>

#include "common/copy.cuh"
#include "gemm/epilogue.cuh"
#include "semi/cuda_kernels.h"
#include "semi/sample.cuh"

namespace jaxsparse::semi {
namespace {

// A warp loads Chunks chunks of 64 along k before it multiplies any.
template <int Width, int Tokens, int Chunks>
struct StreamTile {
  static constexpr int kWidth = Width, kChunks = Chunks, kFeatures = 8 * Width, kTokens = Tokens,
                       kBlockK = 64 * Chunks;
  static constexpr int kXPitch = 2 * kBlockK + 16, kX = Tokens * kXPitch;  // padded against bank conflicts
};

using Tiles = TileList<StreamTile<4, 8, 2>, StreamTile<8, 8, 1>, StreamTile<8, 16, 1>>;

constexpr int kMaxWarps = 16;

// One lane's part of one chunk. The first index of values is the instruction, 32 along k each.
template <typename Tile>
struct Chunk {
  Vector<uint16_t, Tile::kWidth> values[2][4], meta;

  template <bool Aligned>
  DEVICE void read(const Matmul& p, TileCoord at, int stored, int chunk) {
    const int q = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int feature = at.feature + Tile::kWidth * q, features = p.n - feature;
    const uint16_t* strip = static_cast<const uint16_t*>(p.values) + p.values_offset(stored) + feature;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = chunk * 32 + i / 2 * 8 + 2 * t + i % 2;
      values[i / 4][i % 4] =
          load<Tile::kWidth, Aligned>(strip + int64_t{row} * p.n, row < p.live_rows() ? features : 0);
    }
    const int word = chunk * 4 + t;
    meta = load<Tile::kWidth, Aligned>(p.meta + p.meta_offset(stored) + int64_t{word} * p.n + feature,
                                       word < p.words() ? features : 0);
  }

  template <typename T>
  DEVICE void multiply(float (&acc)[Tile::kWidth / 2][Tile::kTokens / 8][4], uint32_t inputs) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t x[Tile::kTokens / 8][4];
#pragma unroll
      for (int i = 0; i < Tile::kTokens / 8; ++i)
        ptx::load_matrices(x[i], inputs + (8 * i + lane % 8) * Tile::kXPitch + half * 64 + lane / 8 * 16);
#pragma unroll
      for (int j = 0; j < Tile::kWidth / 2; ++j) {
        uint32_t a[4];  // each register pairs the two values of one group of one feature
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          a[i] = __byte_perm(values[half][i / 2 * 2].words[j], values[half][i / 2 * 2 + 1].words[j],
                             i % 2 ? 0x7632 : 0x5410);
        }
#pragma unroll
        for (int i = 0; i < Tile::kTokens / 8; ++i) {
          ptx::mma_sparse<T>(acc[j][i], a, x[i], ptx::sanitize_codes(meta.words[j]), half);
        }
      }
    }
  }
};

template <typename T, typename Tile, bool Aligned>
__global__ void __launch_bounds__(32 * kMaxWarps) semi_matmul_stream(const TiledMatmul p) {
  char* const shared = ptx::shared_memory();
  const RowTile at = p.grid.row_tile(blockIdx.x);
  if (at.empty()) return;
  const int stored = p.stored(at.matrix);
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, q = threadIdx.x % 32 / 4, t = threadIdx.x % 4;

  char* inputs = shared + warp * Tile::kX;
  float acc[Tile::kWidth / 2][Tile::kTokens / 8][4] = {};
  for (int step = warp; step < ceil_div(p.k, Tile::kBlockK); step += warps) {
    Chunk<Tile> chunks[Tile::kChunks];
#pragma unroll
    for (int i = 0; i < Tile::kChunks; ++i)
      chunks[i].template read<Aligned>(p, at, stored, step * Tile::kChunks + i);
    const uint16_t* x = static_cast<const uint16_t*>(p.x) + at.row(p) * p.k + step * Tile::kBlockK;
    copy_box<Tile::kTokens, Tile::kBlockK, Tile::kXPitch, 32, Aligned>(inputs, x, p.k, at.end - at.token,
                                                                       p.k - step * Tile::kBlockK);
    ptx::copy_commit();
    ptx::copy_wait<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Tile::kChunks; ++i)
      chunks[i].template multiply<T>(acc, ptx::shared_address(inputs) + 128 * i);
    __syncwarp();
  }

  const AccTile<float, Tile::kFeatures> tile = {reinterpret_cast<float*>(shared)};
  const ColumnSample<4, Aligned> sample(p, stored, at.feature + tile.own_feature());
  __syncthreads();  // the sums go over the buffers of x
  const int tokens = min(Tile::kTokens, at.end - at.token);
#pragma unroll
  for (int i = 0; i < Tile::kTokens / 4; ++i) {
    const int token = i / 2 * 8 + 2 * t + i % 2;
    if (token >= tokens) break;
#pragma unroll
    for (int j = 0; j < Tile::kWidth; ++j) {
      tile.at(warp * tokens + token, Tile::kWidth * q + j) = acc[j / 2][i / 2][j % 2 * 2 + i % 2];
    }
  }
  __syncthreads();
  tile.template finish_all<T>(p.out, at.row(p), at.feature, p.n, tokens, warps, sample.broken());
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  using Acc = AccTile<float, Tile::kFeatures>;
  static_assert(kMaxWarps * std::max(Tile::kX, Acc::bytes(Tile::kTokens)) <= kPortableShared);
  TiledMatmul p;
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, stream));
  return launch(rows_aligned(p) ? semi_matmul_stream<T, Tile, true> : semi_matmul_stream<T, Tile, false>,
                {stream, p.grid.count(), 32 * plan.split_k,
                 plan.split_k * std::max(Tile::kX, Acc::bytes(std::min(p.m, Tile::kTokens)))},
                p);
}

}  // namespace

const std::vector<TileShape>& stream_tiles() { return Tiles::shapes(); }

cudaError_t matmul_stream(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_half(p.dtype,
                     [&](auto type) { return run<decltype(type), decltype(tile)>(p, plan, stream); });
  });
}

}  // namespace jaxsparse::semi
