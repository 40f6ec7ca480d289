// The portable 2:4 product of 8-bit and 4-bit values, with 16-bit x or with int8. Takes any shape.
// A block owns a tile of y, and cp.async fills a pipeline of stages. A warp takes 32 features of all the
// tile's tokens, and where that leaves warps over, they split each stage's k.
#include "common/copy.cuh"
#include "gemm/scaled_epilogue.cuh"
#include "semi/cuda_kernels.h"
#include "semi/decoder.cuh"
#include "semi/sample.cuh"

namespace jaxsparse::semi {
namespace {

// A stage is Parts chunks, each as deep as 128 bytes of x.
template <int Features, int Tokens, int Parts>
struct DecodedTile {
  static constexpr int kFeatures = Features, kTokens = Tokens, kParts = Parts, kBlockK = 64 * Parts;
  static constexpr int kThreads = Features * Parts;
};

using Tiles = TileList<DecodedTile<32, 8, 8>, DecodedTile<64, 32, 4>, DecodedTile<128, 64, 1>>;

// A stage holds values[stored row][Features], meta[word][Features], x[Tokens][block_k] and any
// scales[run][Features]. The first three are padded against bank conflicts.
template <typename D, typename Tile>
struct Stage {
  static constexpr int kBlockK = Tile::kParts * D::kChunkK, kRows = Tile::kParts * D::kChunkRows,
                       kRuns = D::kGrouped * kBlockK / kRun;
  static constexpr int kValuesPitch = Tile::kFeatures + 16, kMetaPitch = 2 * Tile::kFeatures + 32,
                       kXPitch = 128 * Tile::kParts + 16;
  static constexpr int kMeta = kRows * kValuesPitch, kX = kMeta + kBlockK / 16 * kMetaPitch,
                       kScales = kX + Tile::kTokens * kXPitch;
  static constexpr int kBytes = kScales + kRuns * 4 * Tile::kFeatures,
                       kStages = std::min(4, kPortableShared / kBytes);
  static_assert(kStages >= 2 &&
                AccTile<float, Tile::kFeatures>::bytes(Tile::kParts * Tile::kTokens) <= kStages * kBytes);
};

struct DecodedMatmul : TiledMatmul {
  bool aligned;
};

template <typename D, typename Tile>
__global__ void __launch_bounds__(Tile::kThreads) semi_matmul_decoded(const DecodedMatmul p) {
  using T = typename D::T;
  using Layout = Stage<D, Tile>;
  constexpr int kBlockK = Layout::kBlockK, kTokenFragments = Tile::kTokens / 8;
  char* const shared = ptx::shared_memory();
  const RowTile at = p.grid.row_tile(blockIdx.x);
  if (at.empty()) return;
  const int stored = p.stored(at.matrix);
  const int lane = threadIdx.x % 32, feature = threadIdx.x % Tile::kFeatures - lane,
            part = threadIdx.x / Tile::kFeatures;

  const auto fill = [&](int index, int step) {
    char* stage = shared + index * Layout::kBytes;
    const int64_t n = p.n, row = step * Layout::kRows, word = step * (kBlockK / 16);
    const int features = min(Tile::kFeatures, p.n - at.feature);
    copy_bytes<Layout::kRows, Tile::kFeatures, Layout::kValuesPitch, Tile::kThreads>(
        stage, static_cast<const char*>(p.values) + p.values_offset(stored, D::kBits) + row * n + at.feature,
        n, p.live_rows(D::kBits) - row, features, p.aligned);
    copy_bytes<kBlockK / 16, 2 * Tile::kFeatures, Layout::kMetaPitch, Tile::kThreads>(
        stage + Layout::kMeta, p.meta + p.meta_offset(stored) + word * n + at.feature, 2 * n,
        p.words() - word, 2 * features, p.aligned);
    copy_bytes<Tile::kTokens, 128 * Tile::kParts, Layout::kXPitch, Tile::kThreads>(
        stage + Layout::kX, static_cast<const T*>(p.x) + at.row(p) * p.k + step * kBlockK,
        int64_t{p.k} * sizeof(T), at.end - at.token, min(kBlockK, p.k - step * kBlockK) * sizeof(T),
        p.aligned);
    for (int i = 4 * threadIdx.x; D::kGrouped && i < Layout::kRuns * Tile::kFeatures;
         i += 4 * Tile::kThreads) {
      const int own = i % Tile::kFeatures;
      const float* const scales = p.groups.row(stored, step * Layout::kRuns + i / Tile::kFeatures, p.n);
      copy_piece(stage + Layout::kScales + 4 * i, reinterpret_cast<const char*>(scales + at.feature + own),
                 4 * (features - own), p.aligned);
    }
  };

  AccType<T> acc[2][kTokenFragments][4] = {};
  pipelined<Layout::kStages>(ceil_div(p.k, kBlockK), fill, [&](int index, int) {
    const char* stage = shared + index * Layout::kBytes;
    typename D::Fragments a[2];
    const int block_k = part * D::kChunkK;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int first = feature + 16 * i;
      typename D::Stored stored;
      stored.load(
          threadIdx.x % 32,
          [&](int row) {
            return ptx::shared_address(stage) + (part * D::kChunkRows + row) * Layout::kValuesPitch + first;
          },
          [&](int word, int q) {
            return *reinterpret_cast<const uint32_t*>(
                stage + Layout::kMeta + (block_k / 16 + word) * Layout::kMetaPitch + 2 * first + 4 * q);
          });
      a[i].decode(stored, threadIdx.x % 32, p.values_dtype == DType::kF8);
      if constexpr (D::kGrouped) {
        const auto* const scales =
            reinterpret_cast<const typename D::Scales*>(stage + Layout::kScales + 4 * first);
#pragma unroll
        for (int j = 0; j < 2; ++j) a[i].scale(j, scales[(2 * part + j) * Tile::kFeatures / 2 + lane / 4]);
      }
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
  finish_rows(tile, p.out, p.n, at, Tile::kTokens, Tile::kParts, sample.broken());
}

template <typename D, typename Tile>
cudaError_t run(const Matmul& matmul, cudaStream_t stream) {
  DecodedMatmul p;
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, stream));
  p.aligned = rows_aligned(matmul);
  return launch(semi_matmul_decoded<D, Tile>,
                {stream, p.grid.count(), Tile::kThreads, Stage<D, Tile>::kStages * Stage<D, Tile>::kBytes},
                p);
}

}  // namespace

const std::vector<TileShape>& decoded_tiles() { return Tiles::shapes(); }

cudaError_t matmul_decoded(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    const auto with = [&](auto decoder) {
      if constexpr (std::is_same_v<typename decltype(decoder)::T, f8>) {
        return cudaErrorInvalidValue;  // only Hopper multiplies fp8 by fp8
      } else {
        return run<decltype(decoder), decltype(tile)>(p, stream);
      }
    };
    if (p.values_dtype == DType::kI4) return with_decoder<4, true>(p.dtype, with);
    return p.groups.scales ? with_decoder<8, true>(p.dtype, with) : with_decoder<8, false>(p.dtype, with);
  });
}

}  // namespace jaxsparse::semi
