// The portable 2:4 product of 8-bit values, with 16-bit x or with int8. Takes any shape.
// A block owns a tile of y, and cp.async fills a pipeline of stages. A warp takes 32 features of all the
// tile's tokens, and where that leaves warps over, they split each stage's k.
#include "common/copy.cuh"
#include "gemm/scaled_epilogue.cuh"
#include "semi/cuda_kernels.h"
#include "semi/fragments_8bit.cuh"
#include "semi/sample.cuh"

namespace jaxsparse::semi {
namespace {

// A stage is Parts chunks, each as deep as 128 bytes of x.
template <int Features, int Tokens, int Parts>
struct Tile8Bit {
  static constexpr int kFeatures = Features, kTokens = Tokens, kParts = Parts, kBlockK = 128 * Parts;
  static constexpr int kThreads = Features * Parts;
};

using Tiles = TileList<Tile8Bit<32, 8, 8>, Tile8Bit<64, 32, 4>, Tile8Bit<128, 64, 1>>;

// values[block_k / 2][Features], meta[block_k / 16][Features] and x[Tokens][block_k], padded against bank
// conflicts.
template <typename T, typename Tile>
struct Stage {
  static constexpr int kBlockK = Tile::kBlockK / sizeof(T);
  static constexpr int kValuesPitch = Tile::kFeatures + 16, kMetaPitch = 2 * Tile::kFeatures + 32,
                       kXPitch = Tile::kBlockK + 16;
  static constexpr int kMeta = kBlockK / 2 * kValuesPitch, kX = kMeta + kBlockK / 16 * kMetaPitch;
  static constexpr int kBytes = kX + Tile::kTokens * kXPitch, kStages = std::min(4, kPortableShared / kBytes);
  static_assert(kStages >= 2 &&
                AccTile<float, Tile::kFeatures>::bytes(Tile::kParts * Tile::kTokens) <= kStages * kBytes);
};

struct Matmul8Bit : TiledMatmul {
  bool aligned;
};

template <typename T, typename Tile>
__global__ void __launch_bounds__(Tile::kThreads) semi_matmul_tiled_8bit(const Matmul8Bit p) {
  using Layout = Stage<T, Tile>;
  constexpr int kBlockK = Layout::kBlockK, kTokenFragments = Tile::kTokens / 8;
  char* const shared = ptx::shared_memory();
  const TileCoord at = p.grid.tile_coord(blockIdx.x);
  const int stored = p.stored(at.matrix);
  const int lane = threadIdx.x % 32, feature = threadIdx.x % Tile::kFeatures - lane,
            part = threadIdx.x / Tile::kFeatures;

  const auto fill = [&](int index, int step) {
    char* stage = shared + index * Layout::kBytes;
    const int64_t n = p.n, row = step * (kBlockK / 2), word = step * (kBlockK / 16);
    const int features = min(Tile::kFeatures, p.n - at.feature);
    copy_bytes<kBlockK / 2, Tile::kFeatures, Layout::kValuesPitch, Tile::kThreads>(
        stage, static_cast<const char*>(p.values) + p.values_offset(stored) + row * n + at.feature, n,
        p.live_rows() - row, features, p.aligned);
    copy_bytes<kBlockK / 16, 2 * Tile::kFeatures, Layout::kMetaPitch, Tile::kThreads>(
        stage + Layout::kMeta, p.meta + p.meta_offset(stored) + word * n + at.feature, 2 * n,
        p.words() - word, 2 * features, p.aligned);
    copy_bytes<Tile::kTokens, Tile::kBlockK, Layout::kXPitch, Tile::kThreads>(
        stage + Layout::kX, static_cast<const T*>(p.x) + at.row(p) * p.k + step * kBlockK,
        int64_t{p.k} * sizeof(T), p.m - at.token, min(kBlockK, p.k - step * kBlockK) * sizeof(T), p.aligned);
  };

  AccType<T> acc[2][kTokenFragments][4] = {};
  pipelined<Layout::kStages>(ceil_div(p.k, kBlockK), fill, [&](int index, int) {
    const char* stage = shared + index * Layout::kBytes;
    Fragments8Bit<T> a[2];
    const int block_k = part * Stored8Bit<T>::kBlockK;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int first = feature + 16 * i;
      Stored8Bit<T> stored;
      stored.load(
          threadIdx.x % 32,
          [&](int row) {
            return ptx::shared_address(stage) + (block_k / 2 + row) * Layout::kValuesPitch + first;
          },
          [&](int word, int q) {
            return *reinterpret_cast<const uint32_t*>(
                stage + Layout::kMeta + (block_k / 16 + word) * Layout::kMetaPitch + 2 * first + 4 * q);
          });
      a[i].decode(stored, threadIdx.x % 32, p.values_dtype == DType::kF8);
    }
#pragma unroll
    for (int j = 0; j < 2 * kTokenFragments; ++j) {
      const int half = j / kTokenFragments, tokens = j % kTokenFragments;
      uint32_t b[4];
      ptx::load_matrices(b, ptx::shared_address(stage) + Layout::kX +
                                (8 * tokens + lane % 8) * Layout::kXPitch + 128 * part + 64 * half +
                                lane / 8 * 16);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (sizeof(T) == 2) {
          ptx::mma_sparse<T>(acc[i][tokens], a[i].values[half], b, a[i].codes[0], half);
        } else {
          ptx::mma_sparse(acc[i][tokens], a[i].values[half], b, a[i].codes[half]);
        }
      }
    }
  });

  const AccTile<AccType<T>, Tile::kFeatures> tile = {reinterpret_cast<AccType<T>*>(shared)};
  const ColumnSample<4, false> sample(p, stored, at.feature + tile.own_feature());
#pragma unroll
  for (int j = 0; j < 2 * kTokenFragments; ++j)
    tile.put_fragment(part * Tile::kTokens + j / 2 * 8, feature + j % 2 * 16, acc[j % 2][j / 2],
                      /*interleaved=*/true);
  __syncthreads();
  finish_tile(tile, p.out, {p.m, p.n}, at, p.n, Tile::kTokens, Tile::kParts, sample.broken());
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, cudaStream_t stream) {
  const Matmul8Bit p = {{matmul, Grid(matmul, Tile::kFeatures, Tile::kTokens)}, rows_aligned(matmul)};
  return launch(semi_matmul_tiled_8bit<T, Tile>,
                {stream, p.grid.count(), Tile::kThreads, Stage<T, Tile>::kStages * Stage<T, Tile>::kBytes},
                p);
}

}  // namespace

const std::vector<TileShape>& tiled_tiles_8bit() { return Tiles::shapes(); }

cudaError_t matmul_tiled_8bit(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    if (p.dtype == DType::kI8) return run<int8_t, decltype(tile)>(p, stream);
    return with_half(p.dtype, [&](auto type) { return run<decltype(type), decltype(tile)>(p, stream); });
  });
}

}  // namespace jaxsparse::semi
