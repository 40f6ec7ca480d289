// The 2:4 product on Hopper for few and middling tokens, where y has too few tiles to occupy the GPU.
// A cluster owns a tile and its blocks split k. They then add their sums through each
// other's shared memory in a fixed order, so there is no scratch buffer and no atomic. Needs rows_aligned.
#include <algorithm>

#include "common/epilogue.cuh"
#include "semi/pipeline_sm90.cuh"

namespace jaxsparse::semi {
namespace {

using Tiles = TileList<HopperTile<1, 1, 8, 2>, HopperTile<1, 1, 16, 2>, HopperTile<1, 1, 32, 2>,
                       HopperTile<1, 1, 64, 2>, HopperTile<1, 1, 96, 2>, HopperTile<1, 1, 128, 2>,
                       HopperTile<2, 1, 64, 2>, HopperTile<2, 1, 96, 2>, HopperTile<2, 1, 128, 2>,
                       HopperTile<2, 1, 256, 1>>;

// What to ask of L2 before TMA starts, in all: about what memory delivers in that time.
constexpr int kPrefetchBytes = 2800 << 10;

struct SplitMatmul : HopperMatmul {
  Divisor split;
  int barriers;  // their offset in shared memory
  int prefetch;  // rows of 128 bytes
};

// TMA's first load waits for its descriptor. Meanwhile the idle warps ask L2 for the first rows of weights.
template <typename Tile>
DEVICE void prefetch_weights(const SplitMatmul& p, Place at, int first_row) {
  const int feature = at.feature + threadIdx.x % Tile::kAllSlabs * 64;
  const auto* values = static_cast<const uint16_t*>(p.values) + p.values_offset(at.matrix) + feature;
#pragma unroll 1
  for (int i = threadIdx.x; i < p.prefetch; i += 128 * Tile::kGroups) {
    const int row = first_row + i / Tile::kAllSlabs;
    if (row < p.live_rows() && feature < p.n) ptx::prefetch(values + int64_t{row} * p.n);
  }
}

// Adds up this block's share of the tile, whose sums lie in `split` blocks, and stores it. Remote loads are
// slow, so a thread starts Items of them in each of two blocks before it uses any.
template <typename T, typename Tile, int Items>
DEVICE void reduce(const SplitMatmul& p, SumTile<float, Tile::kFeatures> tile, Place at, int part) {
  const int count = min(Tile::kTokens, p.m - at.token) * tile.kQuads, split = p.split.value,
            stride = split * blockDim.x;
#pragma unroll 1
  for (int first = part * blockDim.x + threadIdx.x; first < count; first += Items * stride) {
    Vector<float, 4> sums[Items] = {};
#pragma unroll 1
    for (int source = 0; source < split; source += 2) {
      Vector<float, 4> loaded[Items][2] = {};
#pragma unroll
      for (int j = 0; j < 2 * Items; ++j) {
        const unsigned i = first + j / 2 * stride;
        const uint32_t address = ptx::shared_address(&tile.at(i / tile.kQuads, i % tile.kQuads * 4));
        const int owner = source + j % 2;
        if (i < count && owner < split)
          loaded[j / 2][j % 2] = ptx::load_remote(ptx::in_block(address, owner));
      }
#pragma unroll
      for (int j = 0; j < 4 * Items; ++j)
        sums[j / 4].at[j % 4] += loaded[j / 4][0].at[j % 4] + loaded[j / 4][1].at[j % 4];
    }
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      const unsigned i = first + item * stride;
      if (i < count)
        finish<T>(p.out, at.row(p) + i / tile.kQuads, at.feature + i % tile.kQuads * 4, p.n, sums[item]);
    }
  }
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(128 * Tile::kGroups + 32)
    semi_matmul_split(const __grid_constant__ SplitMatmul p) {
  char* const shared = ptx::shared_memory();
  const int part = blockIdx.x % p.split, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool producer = warp == 4 * Tile::kGroups;
  Pipeline<T, Tile, /*MayPair=*/false> pipeline(p, ptx::shared_address(shared),
                                                ptx::shared_address(shared) + p.barriers);
  const Place at = pipeline.place(blockIdx.x / p.split);
  const int steps = ceil_div(p.k, Tile::kDepth), first = steps * part / p.split,
            last = steps * (part + 1) / p.split;
  const SumTile<float, Tile::kFeatures> tile = {reinterpret_cast<float*>(shared)};  // over the spent stages

  if (!producer) prefetch_weights<Tile>(p, at, first * (Tile::kDepth / 2));
  pipeline.start(warp);
  typename Tile::Sums sums;
  if (producer) {
    if (ptx::elect_one()) pipeline.produce(at, first, last);
  } else {
    pipeline.consume(sums, warp / 4, last - first);
  }
  __syncthreads();
  if (!producer) {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const int feature = (warp / 4 * Tile::kSlabs + slab) * 64 + warp % 4 * 16;
#pragma unroll
      for (int token = 0; token < Tile::kTokens; token += 8)
        tile.put_fragment(token, feature, &sums[slab][token / 2]);
    }
  }

  if (p.split.value == 1) {
    __syncthreads();
    tile.template finish_all<T>(p.out, at.row(p), at.feature, p.n, min(Tile::kTokens, p.m - at.token), 1);
  } else {
    ptx::cluster_sync_shared();
    reduce<T, Tile, (Tile::kTokens * Tile::kAllSlabs >= 64 ? 4 : 1)>(p, tile, at, part);
    ptx::cluster_sync();  // shared memory goes with its block
  }
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  SplitMatmul p;
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, /*paired=*/false, plan.stages));
  p.split = Divisor(plan.split);
  p.barriers = std::max(p.stages * Tile::kStage, SumTile<float, Tile::kFeatures>::bytes(Tile::kTokens));
  const int64_t blocks = p.grid.count() * plan.split;
  p.prefetch = kPrefetchBytes / 128 * int64_t{ceil_div(p.m, Tile::kTokens)} / blocks;
  p.prefetch = std::min({p.prefetch, 512, p.live_rows() / plan.split * Tile::kAllSlabs});
  return launch(
      semi_matmul_split<T, Tile>,
      {stream, blocks, 128 * Tile::kGroups + 32, p.barriers + kBarrierBytes, kHopperShared, plan.split}, p);
}

}  // namespace

const std::vector<TileShape>& split_tiles() { return Tiles::shapes(); }

cudaError_t matmul_split(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_half(p.dtype,
                     [&](auto type) { return run<decltype(type), decltype(tile)>(p, plan, stream); });
  });
}

}  // namespace jaxsparse::semi
