// The portable 2:4 product for many tokens. Takes any shape.
// A block owns a tile of y over all of k, and feeds mma.sp from a pipeline of stages that cp.async
// fills. Rows that are not 16-byte aligned go through registers, an element at a time.
#include "common/copy.cuh"
#include "gemm/epilogue.cuh"
#include "semi/cuda_kernels.h"
#include "semi/sample.cuh"

namespace jaxsparse::semi {
namespace {

// A stage is values[32][Features], meta[4][Features] and x[Tokens][64]. Rows are padded so that the eight
// that one ldmatrix reads fall into different banks. The warps form a grid, two of them along features.
template <int Features, int Tokens, int Stages, int Warps>
struct PortableTile {
  static constexpr int kFeatures = Features, kTokens = Tokens, kBlockK = 64, kStages = Stages;
  static constexpr int kFeatureFragments = Features / 2 / 16, kTokenFragments = Tokens / (Warps / 2) / 8,
                       kThreads = 32 * Warps;
  static constexpr int kValuesPitch = 2 * Features + 16, kMetaPitch = 2 * Features + 32,
                       kXPitch = 2 * kBlockK + 16;
  static constexpr int kMeta = 32 * kValuesPitch, kX = kMeta + 4 * kMetaPitch, kStage = kX + Tokens * kXPitch;
  static constexpr int kShared = Stages * kStage;
  static_assert(AccTile<float, Features>::bytes(Tokens) <= kShared && kShared <= kPortableShared);

  using Acc = float[kFeatureFragments][kTokenFragments][4];
};

using Tiles = TileList<PortableTile<64, 64, 5, 4>, PortableTile<128, 64, 4, 4>, PortableTile<128, 128, 3, 8>>;

template <typename Tile, bool Aligned>
DEVICE void fill(char* stage, const Matmul& p, RowTile at, int stored, int step) {
  const auto* values = static_cast<const uint16_t*>(p.values) + p.values_offset(stored) + at.feature;
  const uint16_t* meta = p.meta + p.meta_offset(stored) + at.feature;
  const auto* x = static_cast<const uint16_t*>(p.x) + at.row(p) * p.k;
  copy_box<32, Tile::kFeatures, Tile::kValuesPitch, Tile::kThreads, Aligned>(
      stage, values + int64_t{step} * 32 * p.n, p.n, p.live_rows() - step * 32, p.n - at.feature);
  copy_box<4, Tile::kFeatures, Tile::kMetaPitch, Tile::kThreads, Aligned>(
      stage + Tile::kMeta, meta + int64_t{step} * 4 * p.n, p.n, p.words() - step * 4, p.n - at.feature);
  copy_box<Tile::kTokens, 64, Tile::kXPitch, Tile::kThreads, Aligned>(stage + Tile::kX, x + step * 64, p.k,
                                                                      at.end - at.token, p.k - step * 64);
}

// Multiplies one stage into the warp's part of the tile, whose corner is at (feature, token).
template <typename T, typename Tile>
DEVICE void multiply(typename Tile::Acc& acc, uint32_t stage, int feature, int token) {
  const int lane = threadIdx.x % 32;
  // Rows (word 0, features 0-7), (word 0, features 8-15), (word 1, features 0-7) and so on, transposed.
  uint32_t codes[Tile::kFeatureFragments];
  ptx::load_matrices_transposed(codes,
                                stage + Tile::kMeta + lane % 8 / 2 * Tile::kMetaPitch +
                                    2 * (feature + lane / 8 % Tile::kFeatureFragments * 16 + lane % 2 * 8));
#pragma unroll
  for (uint32_t& code : codes) code = ptx::sanitize_codes(code);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t a[Tile::kFeatureFragments][4], b[4];
#pragma unroll
    for (int i = 0; i < Tile::kFeatureFragments; ++i) {
      ptx::load_matrices_transposed(a[i], stage +
                                              (half * 16 + lane / 16 * 8 + lane % 8) * Tile::kValuesPitch +
                                              2 * (feature + i * 16 + lane / 8 % 2 * 8));
    }
#pragma unroll
    for (int j = 0; j < Tile::kTokenFragments; ++j) {
      ptx::load_matrices(
          b, stage + Tile::kX + (token + j * 8 + lane % 8) * Tile::kXPitch + half * 64 + lane / 8 * 16);
#pragma unroll
      for (int i = 0; i < Tile::kFeatureFragments; ++i)
        ptx::mma_sparse<T>(acc[i][j], a[i], b, codes[i], half);
    }
  }
}

template <typename T, typename Tile, bool Aligned>
__global__ void __launch_bounds__(Tile::kThreads, Aligned ? 2 : 1) semi_matmul_tiled(const TiledMatmul p) {
  char* const shared = ptx::shared_memory();
  const RowTile at = p.grid.row_tile(blockIdx.x);
  if (at.empty()) return;
  const int stored = p.stored(at.matrix);
  const int feature = threadIdx.x / 32 % 2 * Tile::kFeatures / 2,
            token = threadIdx.x / 64 * 8 * Tile::kTokenFragments;
  const int steps = ceil_div(p.k, Tile::kBlockK);

  typename Tile::Acc acc = {};
  for (int step = 1 - Tile::kStages; step < steps; ++step) {
    if (step >= 0) {
      ptx::copy_wait<Tile::kStages - 2>();
      __syncthreads();  // this step's stage has arrived, and the last step's is free
    }
    const int ahead = step + Tile::kStages - 1;
    if (ahead < steps)
      fill<Tile, Aligned>(shared + ahead % Tile::kStages * Tile::kStage, p, at, stored, ahead);
    ptx::copy_commit();
    if (step >= 0)
      multiply<T, Tile>(acc, ptx::shared_address(shared) + step % Tile::kStages * Tile::kStage, feature,
                        token);
  }

  const AccTile<float, Tile::kFeatures> tile = {reinterpret_cast<float*>(shared)};
  const ColumnSample<4, Aligned> sample(p, stored, at.feature + tile.own_feature());
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Tile::kFeatureFragments; ++i) {
#pragma unroll
    for (int j = 0; j < Tile::kTokenFragments; ++j)
      tile.put_fragment(token + j * 8, feature + i * 16, acc[i][j]);
  }
  __syncthreads();
  tile.template finish_all<T>(p.out, at.row(p), at.feature, p.n, min(Tile::kTokens, at.end - at.token), 1,
                              sample.broken());
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, cudaStream_t stream) {
  TiledMatmul p;
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, stream));
  return launch(rows_aligned(p) ? semi_matmul_tiled<T, Tile, true> : semi_matmul_tiled<T, Tile, false>,
                {stream, p.grid.count(), Tile::kThreads, Tile::kShared}, p);
}

}  // namespace

const std::vector<TileShape>& tiled_tiles() { return Tiles::shapes(); }

cudaError_t matmul_tiled(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_half(p.dtype, [&](auto type) { return run<decltype(type), decltype(tile)>(p, stream); });
  });
}

}  // namespace jaxsparse::semi
