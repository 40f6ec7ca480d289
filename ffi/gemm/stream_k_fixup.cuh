// Adds up the tiles that stream_k.h divides among several blocks, in a fixed order and with no atomic.
//
// Each thread leaves its sums in scratch memory for the same thread of the block that finishes the tile, and
// each warp then raises a flag. Scratch memory starts as junk, so a tiny kernel clears the flags first.
#pragma once

#include "common/elements.cuh"
#include "common/ptx_sm90.cuh"
#include "gemm/stream_k.h"
#include "gemm/stream_k_scratch.h"

namespace jaxsparse {

struct Flags {
  int* at;
  int count;
};

// This starts after all earlier work has ended, so the product that it lets start may read its operands at
// once.
static __global__ void __launch_bounds__(256) clear_fixup_flags(const Flags flags) {
  ptx::launch_dependents();
  for (int i = threadIdx.x; i < flags.count; i += 256) flags.at[i] = 0;
}

class Fixup {
 public:
  // Call this just before launching the product, and launch that `early` if the schedule shares tiles.
  template <typename Tile>
  cudaError_t prepare(const Schedule& schedule, int cluster_size, void* scratch, cudaStream_t stream) {
    if (!schedule.shares_tiles()) return cudaSuccess;
    if (!scratch) return cudaErrorInvalidValue;
    const int blocks = schedule.workers() * cluster_size;
    distance_ = schedule.partner_distance() * cluster_size;
    sums_ = scratch, flags_ = static_cast<int*>(scratch) + int64_t{blocks} * Tile::kFeatures * Tile::kTokens;
    return launch(clear_fixup_flags, {stream, 1, 256}, Flags{flags_, blocks * kFixupWarps});
  }

  // The warpgroups that multiply call this after each piece. Returns whether `acc` now covers all of
  // k.
  template <typename Tile, typename S, int MTiles, int Count>
  DEVICE bool complete(S (&acc)[MTiles][Count], const Piece& piece) const {
    if (piece.partials == 0) return true;
    constexpr int kThreads = 128 * Tile::kGroups, kQuads = MTiles * Count / 4;
    const unsigned thread = ptx::thread_here();
    const auto quads = [&](int block) {
      return static_cast<Vector<S, 4>*>(sums_) + block * (kQuads * kThreads) + thread;
    };
    const auto flag = [&](int block) { return flags_ + block * kFixupWarps + thread / 32; };
    const auto sums = [&](int quad) { return acc[4 * quad / Count] + 4 * quad % Count; };

    ptx::wait_for_prerequisite();
    if (piece.partials == Piece::kUnfinished) {
      Vector<S, 4>* const to = quads(blockIdx.x);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) to[i * kThreads] = {{sums(i)[0], sums(i)[1], sums(i)[2], sums(i)[3]}};
      __syncwarp();
      if (ptx::elect_one()) ptx::raise_flag(flag(blockIdx.x));
      return false;
    }
#pragma unroll 1
    for (int partner = 1; partner <= piece.partials; ++partner) {
      const int block = blockIdx.x - partner * distance_;
      const Vector<S, 4>* const from = quads(block);
      ptx::wait_for_flag(flag(block));
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const Vector<S, 4> quad = from[i * kThreads];
#pragma unroll
        for (int j = 0; j < 4; ++j) sums(i)[j] += quad.at[j];
      }
    }
    return true;
  }

 private:
  void* sums_;    // [block][quad][thread]
  int* flags_;    // [block][warp]
  int distance_;  // in blocks, between those that share a tile
};

}  // namespace jaxsparse
