// The block product on Hopper for few and middling tokens, where y has too few tiles to occupy the GPU.
// A cluster owns a strip of one block column, and its blocks split the strip's squares. They then add their
// sums through each other's shared memory in a fixed order. x and y have features last.
#include <algorithm>

#include "block/cuda_kernels.h"
#include "block/fragments.cuh"
#include "block/strip_maps.h"
#include "common/cluster_sum.cuh"
#include "common/ring.cuh"
#include "common/scaled_epilogue.cuh"
#include "common/wgmma.cuh"

namespace jaxsparse::block {
namespace {

// A stage is a slice of x and then a square of values. With a side of 32, two warps multiply zeros.
template <int Side, int Tokens>
struct SplitTile {
  static constexpr int kFeatures = Side, kTokens = Tokens, kDepth = Side;
};

using Tiles = TileList<SplitTile<32, 16>, SplitTile<32, 32>, SplitTile<32, 64>, SplitTile<32, 128>,
                       SplitTile<64, 16>, SplitTile<64, 32>, SplitTile<64, 64>, SplitTile<64, 128>>;

struct SplitMatmul : Matmul {
  StripMaps maps;
  Grid grid;
  Divisor split, block_width, squares;  // the last counts a block's depth
  int stages, stage_bytes, square_bytes, barriers;
  uint64_t weight_policy;
};

template <typename T, typename Tile>
constexpr int kSlice = round_up(Tile::kTokens * Tile::kDepth * sizeof(T), 1024);

// For the producer's warp: loads squares `first` to `last` of the strip whose blocks start at `start`.
template <typename T, typename Tile>
DEVICE void produce(const SplitMatmul& p, Ring& ring, Place at, int start, int first, int last) {
  const int feature = at.feature % p.block_width;
  for (; first < last; first += 32) {
    const int mine = min(first + int(threadIdx.x % 32), last - 1), i = start + mine / p.squares;
    const int rows = p.walk.crossing(at.matrix, i),
              blocks = at.matrix * p.walk.blocks + p.walk.stored(at.matrix, i);
#pragma unroll 1
    for (int j = 0; j < min(32, last - first); ++j, ring.advance()) {
      const int row = __shfl_sync(~0u, rows, j), block = __shfl_sync(~0u, blocks, j),
                d = (first + j) % p.squares * Tile::kDepth;
      const uint32_t to = ptx::shared_address(ptx::shared_memory()) + ring.index() * p.stage_bytes,
                     barrier = ring.full(ring.index());
      if (!ptx::elect_one()) continue;
      ring.wait_until_empty();
      ptx::barrier_expect(barrier, Tile::kTokens * Tile::kDepth * sizeof(T) + p.square_bytes);
      ptx::load_box(to + kSlice<T, Tile>, p.maps.of_row(p, row),
                    {p.depth_last ? d : feature, p.depth_last ? feature : d, block}, barrier,
                    p.weight_policy);
      ptx::load_box(to, p.maps.x, {row * p.depth + d, at.token, at.matrix}, barrier, ptx::kEvictNormal);
    }
  }
}

template <typename T, typename Tile, bool Widened>
DEVICE void consume(const SplitMatmul& p, Ring& ring, Sum<T> (&sums)[Tile::kTokens / 2], int warp,
                    int steps) {
  constexpr int kRow = Tile::kDepth * sizeof(T);
  ptx::pin(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const uint32_t stage = ptx::shared_address(ptx::shared_memory()) + ring.index() * p.stage_bytes;
    uint32_t a[kRow / 32][4] = {};
    ring.wait_until_full();
    if (Tile::kFeatures == 64 || warp < 2)
      load_features<T, Tile::kDepth, Widened>(a, stage + kSlice<T, Tile>, 16 * warp, p.depth_last,
                                              p.values_dtype == DType::kF8);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kRow / 32; ++i)
      ptx::wgmma<false>(T{}, sums, a[i], ptx::operand(stage, kRow) + i * 32 / 16);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    if (threadIdx.x % 32 == 0) ptx::barrier_arrive(ring.empty(ring.index()));
  }
  ptx::pin(sums);
}

// Adds up this block's share of the tile, whose sums lie in each block of the cluster, and stores it.
template <typename S, int Features>
DEVICE void reduce(const SplitMatmul& p, SumTile<S, Features> tile, Place at, int tokens, int part) {
  const int split = p.split.value;
#pragma unroll 1
  for (int i = part * blockDim.x + threadIdx.x; i < tokens * tile.kQuads; i += split * blockDim.x) {
    const int token = i / tile.kQuads, offset = i % tile.kQuads * 4;
    finish_runs<1, 4>(
        p.out, {p.m, p.n}, at.matrix, at.feature + offset, p.n, [&](int) { return at.token + token; },
        sum_over_cluster(tile.quad(token, offset), split).at);
  }
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(128 + 32) block_matmul_split(const __grid_constant__ SplitMatmul p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), part = blockIdx.x % p.split;
  const Place at = p.grid.place(blockIdx.x / p.split);
  const int column = at.feature / p.block_width, start = p.walk.start(at.matrix, column),
            end = p.walk.start(at.matrix, column + 1);
  Ring ring(ptx::shared_address(ptx::shared_memory()) + p.barriers, p.stages);
  if (warp == 4 && ptx::elect_one()) {
    ptx::prefetch_map(p.maps.values), ptx::prefetch_map(p.maps.x), ptx::prefetch_map(p.maps.edge);
    ring.initialize(4);
  }
  if (threadIdx.x < Tile::kFeatures) prefetch_numbers(p.out, at.matrix, at.feature + threadIdx.x, p.n);
  __syncthreads();
  const int steps = max(0, end - start) * p.squares.value, share = steps / p.split, spare = steps % p.split;
  const int first = share * part + min(part, spare), last = first + share + (part < spare);

  Sum<T> sums[Tile::kTokens / 2] = {};
  const bool bytes = sizeof(T) == 1 || size_of(p.values_dtype) == 1;
  if (warp == 4) {
    produce<T, Tile>(p, ring, at, start, first, last);
  } else if (sizeof(T) == 2 && bytes) {
    consume<T, Tile, sizeof(T) == 2>(p, ring, sums, warp, last - first);
  } else {
    consume<T, Tile, false>(p, ring, sums, warp, last - first);
  }
  __syncthreads();

  const SumTile<Sum<T>, Tile::kFeatures> tile = {
      reinterpret_cast<Sum<T>*>(ptx::shared_memory())};  // over the spent stages
  if (16 * warp < Tile::kFeatures) {
#pragma unroll
    for (int token = 0; token < Tile::kTokens; token += 8)
      tile.put_fragment(token, 16 * warp, &sums[token / 2], bytes);
  }
  p.split.value > 1 ? ptx::cluster_sync_shared() : __syncthreads();
  reduce(p, tile, at, min(Tile::kTokens, p.m - at.token), part);
  if (p.split.value > 1) ptx::cluster_sync();  // shared memory goes with its block
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  SplitMatmul p;
  static_cast<Matmul&>(p) = matmul;
  JAXSPARSE_TRY(p.maps.describe(p, Tile::kDepth, Tile::kTokens));
  p.grid = Grid(p, Tile::kFeatures, Tile::kTokens);
  p.split = Divisor(plan.split), p.block_width = Divisor(p.width),
  p.squares = Divisor(p.depth / Tile::kDepth);
  p.square_bytes = Tile::kDepth * Tile::kDepth * size_of(p.values_dtype),
  p.stage_bytes = kSlice<T, Tile> + p.square_bytes;
  p.stages = plan.stages;
  p.barriers = std::max(p.stages * p.stage_bytes, SumTile<float, Tile::kFeatures>::bytes(Tile::kTokens));
  // Values that only one block reads should not push x and y out of L2.
  p.weight_policy = p.m <= Tile::kTokens ? ptx::kEvictFirst : ptx::kEvictNormal;
  return launch(
      block_matmul_split<T, Tile>,
      {stream, p.grid.count() * plan.split, 128 + 32, p.barriers + kBarrierBytes, kHopperShared, plan.split},
      p);
}

}  // namespace

const std::vector<TileShape>& split_tiles() { return Tiles::shapes(); }

cudaError_t matmul_split(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_narrow(p.dtype,
                       [&](auto type) { return run<decltype(type), decltype(tile)>(p, plan, stream); });
  });
}

}  // namespace jaxsparse::block
