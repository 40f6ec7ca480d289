// The barriers of a pipeline's stages in shared memory, which TMA fills and warpgroups hand back.
#pragma once

#include "common/ptx_sm90.cuh"

namespace jaxsparse {

constexpr int kMaxStages = 8;
constexpr int kBarrierBytes = 2 * 8 * kMaxStages;

// Every thread that has read what `load_bytes` or another thread wrote to a stage calls this, since racecheck
// does not see one arrive for another. The fence puts those reads before TMA's next writes, which the barrier
// alone does not.
DEVICE void arrive_after_reads(uint32_t barrier) {
  ptx::async_fence();
  ptx::barrier_arrive(barrier);
}

// Each thread keeps its own copy, and so its own stage index and phase.
class PipelineState {
 public:
  DEVICE PipelineState(uint32_t barriers, int stages) : barriers_(barriers), stages_(stages) {}

  // One thread calls this before a barrier of the block. So many `arrivals` hand each stage back.
  DEVICE void initialize(int arrivals, int producers = 1) const {
#pragma unroll 1
    for (int i = 0; i < stages_; ++i) {
      ptx::barrier_init(full(i), producers);
      ptx::barrier_init(empty(i), arrivals);
    }
    ptx::barrier_init_fence();
  }

  DEVICE int index() const { return index_; }
  DEVICE int phase() const { return phase_; }
  DEVICE uint32_t full(int index) const { return barriers_ + 16 * index; }
  DEVICE uint32_t empty(int index) const { return barriers_ + 16 * index + 8; }
  DEVICE void wait_until_full() const { ptx::barrier_wait(full(index_), phase_); }
  DEVICE void wait_until_empty() const { ptx::barrier_wait(empty(index_), phase_ ^ 1); }

  // A whole warp calls this on both sides of a loop. If the code around the loop has to spill the phase, it
  // then does so outside.
  DEVICE void copy_phase() { phase_ = __shfl_sync(~0u, phase_, 0); }

  // Moves on by no more than a whole round of stages.
  DEVICE void advance(int stages = 1) {
    if ((index_ += stages) >= stages_) index_ -= stages_, phase_ ^= 1;
  }

 private:
  const uint32_t barriers_;
  const int stages_;
  int index_ = 0, phase_ = 0;
};

}  // namespace jaxsparse
