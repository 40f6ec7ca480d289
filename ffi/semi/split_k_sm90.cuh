// The 2:4 product on Hopper for few and middling tokens, where y has too few tiles to occupy the GPU.
// A cluster owns a tile and its blocks split k. They then add their sums through each
// other's shared memory in a fixed order, so there is no scratch buffer and no atomic. Needs rows_aligned.
#pragma once

#include <algorithm>

#include "gemm/split_k_epilogue.cuh"
#include "semi/pipeline_sm90.cuh"
#include "semi/sample.cuh"

namespace jaxsparse::semi {

// The warpgroups and the producer's warp. The epilogue needs a whole number of threads for each row of a
// tile.
template <typename Tile>
constexpr int kSplitKThreads = round_up(128 * Tile::kGroups + 32, Tile::kFeatures / 4);

struct SplitKMatmul : HopperMatmul {
  Divisor split_k;
  int barriers;  // their offset in shared memory
};

template <typename Tile>
__global__ void __launch_bounds__(kSplitKThreads<Tile>)
    semi_matmul_split_k(const __grid_constant__ SplitKMatmul p) {
  using Sum = AccType<typename Tile::T>;
  char* const shared = ptx::shared_memory();
  const int part = blockIdx.x % p.split_k, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool consumer = warp < 4 * Tile::kGroups;
  Pipeline<Tile, /*MayMulticast=*/false> pipeline(p, ptx::shared_address(shared),
                                                  ptx::shared_address(shared) + p.barriers);
  const RowTile at = pipeline.row_tile(blockIdx.x / p.split_k);
  if (at.empty()) return;
  const int steps = ceil_div(p.k, Tile::kBlockK), first = steps * part / p.split_k,
            last = steps * (part + 1) / p.split_k;
  const AccTile<Sum, Tile::kFeatures> tile = {reinterpret_cast<Sum*>(shared)};  // over the spent stages

  if (consumer) pipeline.prefetch(at, first);
  if (threadIdx.x < Tile::kFeatures) prefetch_numbers(p.out, at.matrix, at.feature + threadIdx.x, p.n);
  pipeline.start(warp);
  const ColumnSample<4, true> sample(p, p.stored(at.matrix), at.feature + tile.own_feature());
  typename Tile::Acc acc;
  if (!consumer) {
    if (warp == 4 * Tile::kGroups && ptx::elect_one()) pipeline.produce(at, first, last);
  } else {
    pipeline.template consume</*EvenSteps=*/false>(acc, warp / 4, last - first,
                                                   Tile::kTokens >= 32 && p.stages > 3);
  }
  const SplitKEpilogue<Sum, Tile::kFeatures, Tile::kTokens, kSplitKThreads<Tile>> epilogue(
      p.out, {p.m, p.n}, at, sample.broken());
  __syncthreads();
  if (consumer) {
#pragma unroll
    for (int m_tile = 0; m_tile < Tile::kMTiles; ++m_tile) {
      const int feature = (warp / 4 * Tile::kMTiles + m_tile) * 64 + warp % 4 * 16;
#pragma unroll
      for (int token = 0; token < Tile::kTokens; token += 8)
        tile.put_fragment(token, feature, &acc[m_tile][token / 2],
                          /*interleaved=*/Tile::Decoder::kInRegisters);
    }
  }
  epilogue.finish(tile, part, p.split_k);
}

template <typename Tile>
cudaError_t run_split_k(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  SplitKMatmul p;
  // A warpgroup that decodes hands a stage back only once the next has arrived, so it takes two.
  JAXSPARSE_TRY(
      p.prepare<Tile>(matmul, /*multicast=*/false, std::clamp(plan.stages, 2, Tile::most_stages(0)), stream));
  p.split_k = Divisor(plan.split_k);
  p.barriers = std::max(p.stages * Tile::kStage, AccTile<float, Tile::kFeatures>::bytes(Tile::kTokens));
  const int64_t blocks = p.grid.count() * plan.split_k;
  p.plan_prefetch<Tile>(blocks, plan.split_k);
  return launch(
      semi_matmul_split_k<Tile>,
      {stream, blocks, kSplitKThreads<Tile>, p.barriers + kBarrierBytes, kHopperShared, plan.split_k}, p);
}

}  // namespace jaxsparse::semi
