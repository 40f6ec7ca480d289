// The block product on Hopper for few and middling tokens, where y has too few tiles to occupy the GPU.
// A cluster owns a strip of one block column, and its blocks split the strip's squares. They then add their
// sums through each other's shared memory in a fixed order. x and y have features last.
#include <algorithm>

#include "block/cuda_kernels.h"
#include "block/fragments.cuh"
#include "block/strip_maps.h"
#include "common/wgmma.cuh"
#include "gemm/pipeline_state.cuh"
#include "gemm/split_k_epilogue.cuh"

namespace jaxsparse::block {
namespace {

// A stage is a slice of x and then a square of values. With a side of 32, two warps multiply zeros.
template <int Side, int Tokens>
struct SplitKTile {
  static constexpr int kFeatures = Side, kTokens = Tokens, kBlockK = Side;
};

using Tiles = TileList<SplitKTile<32, 16>, SplitKTile<32, 32>, SplitKTile<32, 64>, SplitKTile<32, 96>,
                       SplitKTile<32, 128>, SplitKTile<32, 160>, SplitKTile<64, 16>, SplitKTile<64, 32>,
                       SplitKTile<64, 48>, SplitKTile<64, 64>, SplitKTile<64, 80>, SplitKTile<64, 96>,
                       SplitKTile<64, 112>, SplitKTile<64, 128>, SplitKTile<64, 160>, SplitKTile<64, 208>>;

struct SplitKMatmul : Matmul {
  StripMaps maps;
  Grid grid;
  Divisor split_k, block_width, squares;  // `squares` counts along a block's k
  int stages, stage_bytes, square_bytes, barriers;
  uint64_t weight_policy;
};

template <typename T, typename Tile>
constexpr int kSlice = round_up(Tile::kTokens * Tile::kBlockK * sizeof(T), 1024);

// The producer's warp calls this. It loads squares `first` to `last` of the strip whose blocks start at
// `start`.
template <typename T, typename Tile>
DEVICE void produce(const SplitKMatmul& p, PipelineState& pipe_state, TileCoord at, int start, int first,
                    int last) {
  const int feature = at.feature % p.block_width, tokens = p.maps.x.rows(at.token, Tile::kTokens);
  for (; first < last; first += 32) {
    const int mine = min(first + int(threadIdx.x % 32), last - 1), i = start + mine / p.squares;
    const int rows = p.walk.crossing(at.matrix, i),
              blocks = at.matrix * p.walk.blocks + p.walk.stored(at.matrix, i);
#pragma unroll 1
    for (int j = 0; j < min(32, last - first); ++j, pipe_state.advance()) {
      const int row = __shfl_sync(~0u, rows, j), block = __shfl_sync(~0u, blocks, j),
                d = (first + j) % p.squares * Tile::kBlockK;
      const uint32_t to = ptx::shared_address(ptx::shared_memory()) + pipe_state.index() * p.stage_bytes,
                     barrier = pipe_state.full(pipe_state.index());
      if (!ptx::elect_one()) continue;
      pipe_state.wait_until_empty();
      ptx::barrier_expect(barrier, tokens * Tile::kBlockK * sizeof(T) + p.square_bytes);
      ptx::load_box(to + kSlice<T, Tile>, p.maps.of_row(p, row),
                    {p.k_last ? d : feature, p.k_last ? feature : d, block}, barrier, p.weight_policy);
      ptx::load_box(to, p.maps.x.at(at.token), {row * p.block_k + d, at.token, at.matrix}, barrier,
                    ptx::kEvictNormal);
    }
  }
}

template <typename T, typename Tile, bool Widened>
DEVICE void consume(const SplitKMatmul& p, PipelineState& pipe_state, AccType<T> (&acc)[Tile::kTokens / 2],
                    int warp, int steps) {
  constexpr int kRow = Tile::kBlockK * sizeof(T);
  ptx::pin(acc);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, pipe_state.advance()) {
    const uint32_t stage = ptx::shared_address(ptx::shared_memory()) + pipe_state.index() * p.stage_bytes;
    uint32_t a[kRow / 32][4] = {};
    pipe_state.wait_until_full();
    if (Tile::kFeatures == 64 || warp < 2)
      load_features<T, Tile::kBlockK, Widened>(a, stage + kSlice<T, Tile>, 16 * warp, p.k_last,
                                               p.values_dtype == DType::kF8);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kRow / 32; ++i)
      ptx::wgmma<false>(T{}, acc, a[i], ptx::operand(stage, kRow) + i * 32 / 16);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    if (threadIdx.x % 32 == 0) ptx::barrier_arrive(pipe_state.empty(pipe_state.index()));
  }
  ptx::pin(acc);
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(128 + 32) block_matmul_split_k(const __grid_constant__ SplitKMatmul p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), part = blockIdx.x % p.split_k;
  const TileCoord at = p.grid.tile_coord(blockIdx.x / p.split_k);
  const int column = at.feature / p.block_width, start = p.walk.start(at.matrix, column),
            end = p.walk.start(at.matrix, column + 1);
  const bool broken = p.walk.broken(at.matrix);
  PipelineState pipe_state(ptx::shared_address(ptx::shared_memory()) + p.barriers, p.stages);
  if (warp == 4 && ptx::elect_one()) {
    ptx::prefetch_map(p.maps.values), ptx::prefetch_map(p.maps.x.at(at.token)),
        ptx::prefetch_map(p.maps.edge);
    pipe_state.initialize(4);
  }
  if (threadIdx.x < Tile::kFeatures) prefetch_numbers(p.out, at.matrix, at.feature + threadIdx.x, p.n);
  __syncthreads();
  const int steps = max(0, end - start) * p.squares.value, share = steps / p.split_k,
            spare = steps % p.split_k;
  const int first = share * part + min(part, spare), last = first + share + (part < spare);

  AccType<T> acc[Tile::kTokens / 2] = {};
  const bool bytes = sizeof(T) == 1 || size_of(p.values_dtype) == 1;
  if (warp == 4) {
    produce<T, Tile>(p, pipe_state, at, start, first, last);
  } else if (sizeof(T) == 2 && bytes) {
    consume<T, Tile, sizeof(T) == 2>(p, pipe_state, acc, warp, last - first);
  } else {
    consume<T, Tile, false>(p, pipe_state, acc, warp, last - first);
  }
  const SplitKEpilogue<AccType<T>, Tile::kFeatures, Tile::kTokens, 128 + 32> epilogue(
      p.out, {p.m, p.n}, RowTile::of(at, p.m), all_broken_if(broken));
  __syncthreads();

  const AccTile<AccType<T>, Tile::kFeatures> tile = {
      reinterpret_cast<AccType<T>*>(ptx::shared_memory())};  // over the spent stages
  if (16 * warp < Tile::kFeatures) {
#pragma unroll
    for (int token = 0; token < Tile::kTokens; token += 8)
      tile.put_fragment(token, 16 * warp, &acc[token / 2], bytes);
  }
  epilogue.finish(tile, part, p.split_k);
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  SplitKMatmul p;
  static_cast<Matmul&>(p) = matmul;
  JAXSPARSE_TRY(p.maps.describe(p, Tile::kBlockK, Tile::kTokens));
  p.grid = Grid(p, Tile::kFeatures, Tile::kTokens);
  p.split_k = Divisor(plan.split_k), p.block_width = Divisor(p.width),
  p.squares = Divisor(p.block_k / Tile::kBlockK);
  p.square_bytes = Tile::kBlockK * Tile::kBlockK * size_of(p.values_dtype),
  p.stage_bytes = kSlice<T, Tile> + p.square_bytes;
  p.stages = plan.stages;
  p.barriers = std::max(p.stages * p.stage_bytes, AccTile<float, Tile::kFeatures>::bytes(Tile::kTokens));
  // Values that only one block reads should not push x and y out of L2.
  p.weight_policy = p.m <= Tile::kTokens ? ptx::kEvictFirst : ptx::kEvictNormal;
  return launch(block_matmul_split_k<T, Tile>,
                {stream, p.grid.count() * plan.split_k, 128 + 32, p.barriers + kBarrierBytes, kHopperShared,
                 plan.split_k},
                p);
}

}  // namespace

const std::vector<TileShape>& split_k_tiles() { return Tiles::shapes(); }

cudaError_t matmul_split_k(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_narrow(p.dtype,
                       [&](auto type) { return run<decltype(type), decltype(tile)>(p, plan, stream); });
  });
}

}  // namespace jaxsparse::block
