// The 2:4 product on Hopper for many tokens. One block per multiprocessor takes tile after tile, and its
// producer loads the next tile while the sums of the last leave through TMA. Several tile heights are
// compiled so that the plan can make the last wave of tiles a full one. Needs rows_aligned.
#pragma once

#include "gemm/stream_k_fixup.cuh"
#include "semi/persistent_epilogues_sm90.cuh"
#include "semi/pipeline_sm90.cuh"

namespace jaxsparse::semi {

struct PersistentMatmul : HopperMatmul {
  Schedule schedule;
  Fixup fixup;
  WgmmaOutput result;

  // Returns this block's piece at each of its turns.
  DEVICE Piece piece(int turn) const { return schedule.piece(blockIdx.x >> (cluster_size - 1), turn); }
};

// The producer has a warpgroup to itself, which gives up registers to the others.
template <typename Tile>
constexpr int kPersistentThreads = 128 * (Tile::kGroups + 1);

template <typename Tile>
__global__ void __launch_bounds__(kPersistentThreads<Tile>, 1)
    semi_matmul_persistent(const __grid_constant__ PersistentMatmul p) {
  using Epilogue = PersistentEpilogue<Tile>;
  constexpr bool kDecodes = Tile::Decoder::kInRegisters, kRagged = kMayBeRagged<typename Tile::T>;
  constexpr int kRegisters = Tile::kGroups == 3 ? 160 : kDecodes ? 240 : 232;
  constexpr int kSteps = kSliceK / Tile::kBlockK;  // in a slice
  static_assert(kDecodes || kSteps % 2 == 0);
  const uint32_t base = ptx::shared_address(ptx::shared_memory());
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
  // Returns the step at which a slice starts. Steps that are not decoded come in pairs, even past the end.
  const auto step = [&](int slice) {
    return kDecodes ? min(slice * kSteps, ceil_div(p.k, Tile::kBlockK)) : slice * kSteps;
  };
  Pipeline<Tile, /*MayMulticast=*/true> pipeline(p, base, base + Epilogue::kBarriers);
  Piece piece;

  pipeline.start(warp);
  if (group == Tile::kGroups) {
    ptx::shrink_registers<(Tile::kGroups == 3 ? 512 : 504) - Tile::kGroups * kRegisters>();
    if (warp % 4 == 0 && ptx::elect_one()) {
      for (int turn = 0; !(piece = p.piece(turn)).empty(); ++turn) {
        const RowTile at = pipeline.row_tile(piece.tile);
        if (kRagged && at.empty()) break;
        pipeline.produce(at, step(piece.first), step(piece.last));
      }
      if (p.cluster_size > 1) pipeline.drain();
    }
  } else {
    ptx::grow_registers<kRegisters>();
    // A ragged product's is worked out again after the main loop, which has no registers to keep it in.
    const auto own_part = [&] {
      RowTile at = pipeline.row_tile(__shfl_sync(~0u, piece.tile, 0));
      at.feature += group * Tile::kMTiles * 64;
      return at;
    };
    for (int turn = 0; !(piece = p.piece(turn)).empty(); ++turn) {
      const RowTile at = own_part();
      if (kRagged && __shfl_sync(~0u, int(at.empty()), 0)) break;
      const Epilogue epilogue(p, p.result, at, warp);
      typename Tile::Acc acc;
      pipeline.template consume</*EvenSteps=*/true>(acc, group, step(piece.last) - step(piece.first),
                                                    /*overlap=*/true);
      if (p.fixup.complete<Tile>(acc, piece))
        epilogue.finish(p, p.result, kRagged ? own_part() : at, acc, group);
      if (kDecodes) __syncwarp();  // which lets the compiler keep the pipeline state in uniform registers
    }
    if (ptx::elect_one()) ptx::store_wait<0>();  // shared memory must outlive the last stores
  }
}

template <typename Tile>
cudaError_t run_persistent(const Matmul& matmul, const Plan& plan, const Device& device, void* scratch,
                           cudaStream_t stream) {
  using Epilogue = PersistentEpilogue<Tile>;
  static_assert(4 * Tile::kGroups <= kFixupWarps && kSliceK % Tile::kBlockK == 0);
  PersistentMatmul p;
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, plan.multicast, Epilogue::kStages, stream));
  JAXSPARSE_TRY(p.result.describe(p.out, p.planes(), {p.m, p.n}));
  if (p.grid.count() > kMaxDimension) return cudaErrorInvalidConfiguration;
  p.schedule = {p.grid, ceil_div(p.k, kSliceK), device.clusters[p.cluster_size],
                p.ragged.sizes ? 1 : plan.tail_split};
  JAXSPARSE_TRY(p.fixup.prepare<Tile>(p.schedule, p.cluster_size, scratch, stream));
  return launch(semi_matmul_persistent<Tile>,
                {stream, p.schedule.workers() * p.cluster_size, kPersistentThreads<Tile>,
                 Epilogue::kBarriers + kBarrierBytes, kHopperShared, p.cluster_size,
                 /*early=*/p.schedule.shares_tiles()},
                p);
}

}  // namespace jaxsparse::semi
