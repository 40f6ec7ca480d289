// What the persistent kernels for 16-bit and 8-bit values have in common: how their blocks go through the
// tiles.
#pragma once

#include "gemm/stream_k_fixup.cuh"
#include "semi/pipeline_sm90.cuh"

namespace jaxsparse::semi {

struct ScheduledMatmul : HopperMatmul {
  Schedule schedule;
  Fixup fixup;

  // Returns this block's piece at each of its turns.
  DEVICE Piece piece(int turn) const { return schedule.piece(blockIdx.x >> (cluster_size - 1), turn); }

  // One thread calls this to load all of them. step(slice) gives the pipeline's step at which a slice starts.
  template <typename Pipeline, typename Step>
  DEVICE void produce(Pipeline& pipeline, Step step) const {
    Piece next;
    for (int turn = 0; !(next = piece(turn)).empty(); ++turn)
      pipeline.produce(pipeline.tile_coord(next.tile), step(next.first), step(next.last));
    if (cluster_size > 1) pipeline.drain();
  }
};

// The producer has a warpgroup to itself, which gives up registers to the others.
template <typename Tile>
constexpr int kPersistentThreads = 128 * (Tile::kGroups + 1);

// Launches such a kernel, whose argument has been through `prepare`.
template <typename Tile, typename Argument>
cudaError_t launch_persistent(void (*kernel)(Argument), Argument& p, const Plan& plan, const Device& device,
                              int shared, void* scratch, cudaStream_t stream) {
  static_assert(4 * Tile::kGroups <= kFixupWarps && kSliceK % Tile::kBlockK == 0);
  if (p.grid.count() > kMaxDimension) return cudaErrorInvalidConfiguration;
  p.schedule = persistent_schedule(p, plan, device);
  JAXSPARSE_TRY(p.fixup.template prepare<Tile>(p.schedule, p.cluster_size, scratch, stream));
  return launch(kernel,
                {stream, p.schedule.workers() * p.cluster_size, kPersistentThreads<Tile>, shared,
                 kHopperShared, p.cluster_size,
                 /*early=*/p.schedule.shares_tiles()},
                p);
}

}  // namespace jaxsparse::semi
