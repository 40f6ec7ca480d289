// The 2:4 product on Hopper for few and middling tokens, where y has too few tiles to occupy the GPU.
// A cluster owns a tile (two, when pairs share) and its blocks split k. They then add their sums through each
// other's shared memory in a fixed order, so there is no scratch buffer and no atomic. Needs rows_aligned.
#include <algorithm>

#include "common/epilogue.cuh"
#include "semi/pipeline_sm90.cuh"

namespace jaxsparse::semi {
namespace {

using Tiles = TileList<HopperTile<1, 1, 8, 2>, HopperTile<1, 1, 16, 2>, HopperTile<1, 1, 32, 2>, HopperTile<1, 1, 64, 1>,
                       HopperTile<1, 1, 8, 4>, HopperTile<1, 1, 16, 4>, HopperTile<1, 1, 64, 2>, HopperTile<1, 1, 128, 1>,
                       HopperTile<2, 1, 8, 2>, HopperTile<2, 1, 16, 2>, HopperTile<2, 1, 32, 2>,
                       HopperTile<2, 1, 64, 1>, HopperTile<2, 1, 64, 2>, HopperTile<2, 1, 128, 1>, HopperTile<2, 1, 128, 2>, HopperTile<2, 1, 256, 1>,
                       HopperTile<2, 2, 64, 1>, HopperTile<2, 2, 128, 1>>;

struct SplitMatmul : HopperMatmul {
  int split;
  int barriers;  // their offset in shared memory
  int prefetch;
};

// Adds up this block's share of the tile, whose sums lie in `split` blocks, and stores it. Remote loads are slow,
// so a thread starts Items of them for each of up to Split blocks before it uses any.
template <typename T, typename Tile, int Items, int Split>
DEVICE void reduce(const SplitMatmul& p, SumTile<float, Tile::kFeatures> tile, Place at, int rank) {
  const int count = min(Tile::kTokens, p.m - at.token) * tile.kQuads, stride = p.split * blockDim.x;
  for (int first = rank / p.pair() * blockDim.x + threadIdx.x; first < count; first += Items * stride) {
    Vector<float, 4> parts[Items][Split] = {};
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      const int i = min(first + item * stride, count - 1);
      const uint32_t address = ptx::shared_address(&tile.at(i / tile.kQuads, i % tile.kQuads * 4));
#pragma unroll
      for (int part = 0; part < Split; ++part) {
        const int owner = part * p.pair() + rank % p.pair();
        if (part < p.split) parts[item][part] = ptx::load_remote(ptx::in_block(address, owner));
      }
    }
#pragma unroll
    for (int item = 0; item < Items; ++item) {
#pragma unroll
      for (int j = 4; j < 4 * Split; ++j) parts[item][0].at[j % 4] += parts[item][j / 4].at[j % 4];
      const int i = first + item * stride;
      if (i < count) finish<T>(p.out, at.row(p) + i / tile.kQuads, at.feature + i % tile.kQuads * 4, p.n, parts[item][0]);
    }
  }
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(128 * Tile::kGroups + 32) semi_matmul_split(const __grid_constant__ SplitMatmul p) {
  extern __shared__ __align__(1024) char shared[];
  const int cluster = p.split * p.pair(), rank = blockIdx.x % cluster, part = rank / p.pair();
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  Pipeline<T, Tile> pipeline(p, ptx::shared_address(shared), ptx::shared_address(shared) + p.barriers, rank);
  const Place at = pipeline.place(blockIdx.x / cluster);
  const int steps = ceil_div(p.k, Tile::kDepth), first = steps * part / p.split, last = steps * (part + 1) / p.split;
  const SumTile<float, Tile::kFeatures> tile = {reinterpret_cast<float*>(shared)};  // over the spent stages

  pipeline.start();
  if (group == Tile::kGroups) {
    if (threadIdx.x % 32 == 0) {
      if (p.prefetch) pipeline.prefetch(at, first, min(last, first + p.stages));
      ptx::await_previous_kernel();
      pipeline.produce(at, first, last);
    }
    __syncwarp();
    ptx::await_previous_kernel();
    ptx::allow_next_kernel();
  } else {
    ptx::await_previous_kernel();
    ptx::allow_next_kernel();
    typename Tile::Sums sums;
    pipeline.consume(sums, group, last - first);
    ptx::named_sync(1, 128 * Tile::kGroups);
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const int feature = (group * Tile::kSlabs + slab) * 64 + threadIdx.x / 32 % 4 * 16;
#pragma unroll
      for (int token = 0; token < Tile::kTokens; token += 8) tile.put_fragment(token, feature, &sums[slab][token / 2]);
    }
  }

  if (cluster == 1) {
    __syncthreads();
  } else {
    ptx::cluster_sync();
  }
  if (p.split == 1) return tile.template finish_all<T>(p.out, at.row(p), at.feature, p.n, min(Tile::kTokens, p.m - at.token), 1);
  if (Tile::kTokens >= 64 && p.split <= 4) {
    reduce<T, Tile, 3, 4>(p, tile, at, rank);
  } else {
    reduce<T, Tile, 1, kMaxCluster>(p, tile, at, rank);
  }
  ptx::cluster_sync_relaxed();  // shared memory goes with its block
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  SplitMatmul p;
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, plan.share, plan.stages));
  p.split = plan.split;
  p.prefetch = g_knobs[4];
  p.barriers = std::max(p.stages * Tile::kStage, SumTile<float, Tile::kFeatures>::bytes(Tile::kTokens));
  const int cluster = p.split * p.pair();
  return launch(semi_matmul_split<T, Tile>,
                {stream, p.grid.count(p) * cluster, 128 * Tile::kGroups + 32, p.barriers + kBarrierBytes, kHopperShared,
                 cluster, /*overlap=*/true},
                p);
}

}  // namespace

const std::vector<TileShape>& split_tiles() { return Tiles::shapes(); }

cudaError_t matmul_split(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_half(p.dtype, [&](auto type) { return run<decltype(type), decltype(tile)>(p, plan, stream); });
  });
}

}  // namespace jaxsparse::semi
