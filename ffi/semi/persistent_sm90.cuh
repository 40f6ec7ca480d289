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
};

// Launches a kernel of two warpgroups and the producer's, whose argument has been through `prepare`.
template <typename Tile, typename Argument>
cudaError_t launch_persistent(void (*kernel)(Argument), Argument& p, const Plan& plan, const Device& device,
                              int shared, void* scratch, cudaStream_t stream) {
  static_assert(4 * Tile::kGroups == kFixupWarps && kSliceK % Tile::kBlockK == 0);
  if (p.grid.count() > kMaxDimension) return cudaErrorInvalidConfiguration;
  p.schedule = persistent_schedule(p, plan, device);
  JAXSPARSE_TRY(p.fixup.template prepare<Tile>(p.schedule, p.cluster_size, scratch, stream));
  return launch(kernel,
                {stream, p.schedule.workers() * p.cluster_size, 384, shared, kHopperShared, p.cluster_size,
                 /*early=*/p.schedule.shares_tiles()},
                p);
}

}  // namespace jaxsparse::semi
