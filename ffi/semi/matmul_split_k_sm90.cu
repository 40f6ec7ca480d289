// The 2:4 product on Hopper for few and middling tokens, where y has too few tiles to occupy the GPU.
// A cluster owns a tile and its blocks split k. They then add their sums through each
// other's shared memory in a fixed order, so there is no scratch buffer and no atomic. Needs rows_aligned.
#include <algorithm>

#include "gemm/epilogue.cuh"
#include "semi/pipeline_sm90.cuh"

namespace jaxsparse::semi {
namespace {

using Tiles = TileList<HopperTile<1, 1, 8, 2>, HopperTile<1, 1, 16, 2>, HopperTile<1, 1, 32, 2>,
                       HopperTile<1, 1, 64, 2>, HopperTile<1, 1, 96, 2>, HopperTile<1, 1, 128, 2>,
                       HopperTile<2, 1, 64, 2>, HopperTile<2, 1, 96, 2>, HopperTile<2, 1, 128, 2>,
                       HopperTile<2, 1, 144, 1>, HopperTile<2, 1, 160, 1>, HopperTile<2, 1, 192, 1>,
                       HopperTile<2, 1, 256, 1>, HopperTile<2, 2, 96, 1>, HopperTile<2, 2, 128, 1>>;

// The warpgroups and the producer's warp. The epilogue needs a whole number of threads for each row of a
// tile.
template <typename Tile>
constexpr int kThreads = round_up(128 * Tile::kGroups + 32, Tile::kFeatures / 4);

// What to ask of L2 before TMA starts, in all: about what memory delivers in that time.
constexpr int kPrefetchBytes = 2800 << 10;

struct SplitKMatmul : HopperMatmul {
  Divisor split_k;
  int barriers;  // their offset in shared memory
  int prefetch;  // rows of 128 bytes
};

// TMA's first load waits for its descriptor. Meanwhile the idle warps ask L2 for the first rows of weights.
template <typename Tile>
DEVICE void prefetch_weights(const SplitKMatmul& p, TileCoord at, int first_row) {
  const int feature = at.feature + threadIdx.x % Tile::kAllMTiles * 64;
  const auto* values = static_cast<const uint16_t*>(p.values) + p.values_offset(at.matrix) + feature;
#pragma unroll 1
  for (int i = threadIdx.x; i < p.prefetch; i += 128 * Tile::kGroups) {
    const int row = first_row + i / Tile::kAllMTiles;
    if (row < p.live_rows() && feature < p.n) ptx::prefetch(values + int64_t{row} * p.n);
  }
}

// Adds up this block's share of the tile, whose sums lie in `split` blocks, and stores it. Remote loads are
// slow, so a thread starts Items of them in each of two blocks before it uses any.
template <typename T, typename Tile, int Items>
DEVICE void reduce(const SplitKMatmul& p, AccTile<float, Tile::kFeatures> tile, TileCoord at, int part,
                   unsigned broken) {
  const int count = min(Tile::kTokens, p.m - at.token) * tile.kQuads, split_k = p.split_k.value,
            stride = split_k * blockDim.x;
#pragma unroll 1
  for (int first = part * blockDim.x + threadIdx.x; first < count; first += Items * stride) {
    Vector<float, 4> acc[Items] = {};
#pragma unroll 1
    for (int source = 0; source < split_k; source += 2) {
      Vector<float, 4> loaded[Items][2] = {};
#pragma unroll
      for (int j = 0; j < 2 * Items; ++j) {
        const unsigned i = first + j / 2 * stride;
        const uint32_t address = ptx::shared_address(&tile.at(i / tile.kQuads, i % tile.kQuads * 4));
        const int owner = source + j % 2;
        if (i < count && owner < split_k)
          loaded[j / 2][j % 2] = ptx::load_remote(ptx::in_block(address, owner));
      }
#pragma unroll
      for (int j = 0; j < 4 * Items; ++j)
        acc[j / 4].at[j % 4] += loaded[j / 4][0].at[j % 4] + loaded[j / 4][1].at[j % 4];
    }
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      const unsigned i = first + item * stride;
      if (i < count)
        finish<T>(p.out, at.row(p) + i / tile.kQuads, at.feature + i % tile.kQuads * 4, p.n, acc[item],
                  broken);
    }
  }
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(kThreads<Tile>)
    semi_matmul_split_k(const __grid_constant__ SplitKMatmul p) {
  char* const shared = ptx::shared_memory();
  const int part = blockIdx.x % p.split_k, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool consumer = warp < 4 * Tile::kGroups;
  Pipeline<T, Tile, /*MayMulticast=*/false> pipeline(p, ptx::shared_address(shared),
                                                     ptx::shared_address(shared) + p.barriers);
  const TileCoord at = pipeline.tile_coord(blockIdx.x / p.split_k);
  const int steps = ceil_div(p.k, Tile::kBlockK), first = steps * part / p.split_k,
            last = steps * (part + 1) / p.split_k;
  const AccTile<float, Tile::kFeatures> tile = {reinterpret_cast<float*>(shared)};  // over the spent stages

  if (consumer) prefetch_weights<Tile>(p, at, first * (Tile::kBlockK / 2));
  pipeline.start(warp);
  const ColumnSample<4, true> sample(p, at.matrix, at.feature + tile.own_feature());
  typename Tile::Acc acc;
  if (!consumer) {
    if (warp == 4 * Tile::kGroups && ptx::elect_one()) pipeline.produce(at, first, last);
  } else {
    pipeline.consume(acc, warp / 4, last - first);
  }
  __syncthreads();
  if (consumer) {
#pragma unroll
    for (int m_tile = 0; m_tile < Tile::kMTiles; ++m_tile) {
      const int feature = (warp / 4 * Tile::kMTiles + m_tile) * 64 + warp % 4 * 16;
#pragma unroll
      for (int token = 0; token < Tile::kTokens; token += 8)
        tile.put_fragment(token, feature, &acc[m_tile][token / 2]);
    }
  }

  if (p.split_k.value == 1) {
    __syncthreads();
    tile.template finish_all<T>(p.out, at.row(p), at.feature, p.n, min(Tile::kTokens, p.m - at.token), 1,
                                sample.broken());
  } else {
    ptx::cluster_sync_shared();
    reduce<T, Tile, (Tile::kTokens * Tile::kAllMTiles >= 64 ? 4 : 1)>(p, tile, at, part, sample.broken());
    ptx::cluster_sync();  // shared memory goes with its block
  }
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  SplitKMatmul p;
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, /*multicast=*/false, plan.stages));
  p.split_k = Divisor(plan.split_k);
  p.barriers = std::max(p.stages * Tile::kStage, AccTile<float, Tile::kFeatures>::bytes(Tile::kTokens));
  const int64_t blocks = p.grid.count() * plan.split_k;
  p.prefetch = kPrefetchBytes / 128 * int64_t{ceil_div(p.m, Tile::kTokens)} / blocks;
  p.prefetch = std::min({p.prefetch, 512, p.live_rows() / plan.split_k * Tile::kAllMTiles});
  return launch(semi_matmul_split_k<T, Tile>,
                {stream, blocks, kThreads<Tile>, p.barriers + kBarrierBytes, kHopperShared, plan.split_k}, p);
}

}  // namespace

const std::vector<TileShape>& split_k_tiles() { return Tiles::shapes(); }

cudaError_t matmul_split_k(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_half(p.dtype,
                     [&](auto type) { return run<decltype(type), decltype(tile)>(p, plan, stream); });
  });
}

}  // namespace jaxsparse::semi
