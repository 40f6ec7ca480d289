// The portable 2:4 product of 8-bit values, with 16-bit x or with int8. Takes any shape.
// A block owns a tile of y, and cp.async fills a ring of stages. A warp takes 32 features of all the tile's
// tokens, and where that leaves warps over, they split each stage's depth.
#include "common/copy.cuh"
#include "common/scaled_epilogue.cuh"
#include "semi/byte_fragments.cuh"
#include "semi/cuda_kernels.h"

namespace jaxsparse::semi {
namespace {

// A stage is Parts chunks, each as deep as 128 bytes of x.
template <int Features, int Tokens, int Parts>
struct ByteTile {
  static constexpr int kFeatures = Features, kTokens = Tokens, kParts = Parts, kDepth = 128 * Parts;
  static constexpr int kThreads = Features * Parts;
};

using Tiles = TileList<ByteTile<32, 8, 8>, ByteTile<64, 32, 4>, ByteTile<128, 64, 1>>;

// values[depth / 2][Features], meta[depth / 16][Features] and x[Tokens][depth], padded against bank
// conflicts.
template <typename T, typename Tile>
struct Stage {
  static constexpr int kDepth = Tile::kDepth / sizeof(T);
  static constexpr int kValuesPitch = Tile::kFeatures + 16, kMetaPitch = 2 * Tile::kFeatures + 32,
                       kXPitch = Tile::kDepth + 16;
  static constexpr int kMeta = kDepth / 2 * kValuesPitch, kX = kMeta + kDepth / 16 * kMetaPitch;
  static constexpr int kBytes = kX + Tile::kTokens * kXPitch, kStages = std::min(4, kPortableShared / kBytes);
  static_assert(kStages >= 2 &&
                SumTile<float, Tile::kFeatures>::bytes(Tile::kParts * Tile::kTokens) <= kStages * kBytes);
};

struct ByteMatmul : TiledMatmul {
  bool aligned;
};

template <typename T, typename Tile>
__global__ void __launch_bounds__(Tile::kThreads) semi_matmul_byte_tiled(const ByteMatmul p) {
  using Layout = Stage<T, Tile>;
  constexpr int kDepth = Layout::kDepth, kTokenFragments = Tile::kTokens / 8;
  char* const shared = ptx::shared_memory();
  const Place at = p.grid.place(blockIdx.x);
  const int lane = threadIdx.x % 32, feature = threadIdx.x % Tile::kFeatures - lane,
            part = threadIdx.x / Tile::kFeatures;

  const auto fill = [&](int index, int step) {
    char* stage = shared + index * Layout::kBytes;
    const int64_t n = p.n, row = step * (kDepth / 2), word = step * (kDepth / 16);
    const int features = min(Tile::kFeatures, p.n - at.feature);
    copy_bytes<kDepth / 2, Tile::kFeatures, Layout::kValuesPitch, Tile::kThreads>(
        stage, static_cast<const char*>(p.values) + p.values_offset(at.matrix) + row * n + at.feature, n,
        p.live_rows() - row, features, p.aligned);
    copy_bytes<kDepth / 16, 2 * Tile::kFeatures, Layout::kMetaPitch, Tile::kThreads>(
        stage + Layout::kMeta, p.meta + p.meta_offset(at.matrix) + word * n + at.feature, 2 * n,
        p.words() - word, 2 * features, p.aligned);
    copy_bytes<Tile::kTokens, Tile::kDepth, Layout::kXPitch, Tile::kThreads>(
        stage + Layout::kX, static_cast<const T*>(p.x) + at.row(p) * p.k + step * kDepth,
        int64_t{p.k} * sizeof(T), p.m - at.token, min(kDepth, p.k - step * kDepth) * sizeof(T), p.aligned);
  };

  Sum<T> sums[2][kTokenFragments][4] = {};
  pipelined<Layout::kStages>(ceil_div(p.k, kDepth), fill, [&](int index, int) {
    const char* stage = shared + index * Layout::kBytes;
    ByteFragments<T> a[2];
    const int depth = part * ByteFragments<T>::kDepth;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int first = feature + 16 * i;
      a[i].load(
          p.values_dtype == DType::kF8,
          [&](int row) {
            return ptx::shared_address(stage) + (depth / 2 + row) * Layout::kValuesPitch + first;
          },
          [&](int word, int q) {
            return *reinterpret_cast<const uint32_t*>(
                stage + Layout::kMeta + (depth / 16 + word) * Layout::kMetaPitch + 2 * first + 4 * q);
          });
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
          ptx::mma_sparse<T>(sums[i][tokens], a[i].values[half], b, a[i].codes[0], half);
        } else {
          ptx::mma_sparse(sums[i][tokens], a[i].values[half], b, a[i].codes[half]);
        }
      }
    }
  });

  const SumTile<Sum<T>, Tile::kFeatures> tile = {reinterpret_cast<Sum<T>*>(shared)};
#pragma unroll
  for (int j = 0; j < 2 * kTokenFragments; ++j)
    tile.put_fragment(part * Tile::kTokens + j / 2 * 8, feature + j % 2 * 16, sums[j % 2][j / 2],
                      /*paired=*/true);
  __syncthreads();
  finish_tile(tile, p.out, {p.m, p.n}, at, p.n, Tile::kTokens, Tile::kParts);
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, cudaStream_t stream) {
  const ByteMatmul p = {{matmul, Grid(matmul, Tile::kFeatures, Tile::kTokens)}, rows_aligned(matmul)};
  return launch(semi_matmul_byte_tiled<T, Tile>,
                {stream, p.grid.count(), Tile::kThreads, Stage<T, Tile>::kStages * Stage<T, Tile>::kBytes},
                p);
}

}  // namespace

const std::vector<TileShape>& byte_tiled_tiles() { return Tiles::shapes(); }

cudaError_t matmul_byte_tiled(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    if (p.dtype == DType::kI8) return run<int8_t, decltype(tile)>(p, stream);
    return with_half(p.dtype, [&](auto type) { return run<decltype(type), decltype(tile)>(p, stream); });
  });
}

}  // namespace jaxsparse::semi
