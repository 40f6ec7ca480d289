// What the Hopper passes share. One block stays on each multiprocessor. One of its threads takes tasks from a
// queue and has TMA load their tiles, and two warpgroups each work on 64 of a task's tokens.
#pragma once

#include "attention/fragments.cuh"
#include "common/wgmma.cuh"
#include "gemm/pipeline_state.cuh"
#include "gemm/token_map.h"

namespace jaxsparse::attention {

constexpr int kHopperThreads = kWorkers + 128, kLoaderRegisters = 40, kWorkerRegisters = 232;

struct Mapped : Scheduled {
  TokenMap own_maps[2], other_maps[2];
};

// What the rows past the last token are loaded from. Their weights are zero, but zero times a stale NaN is
// not.
static __device__ Vector<uint32_t, 4> zero_rows[kTile * 128 / 16];

// What a step brings beside its first tile.
struct alignas(16) Notes {
  uint32_t bits[kTileWords];
  float lse[kTile], deltas[kTile];  // where the step's tokens are queries
  Step step;
};

// Each thread has its own copy, with its own places in the rings.
template <typename T, int HeadDim, Pass Kind>
class Pipeline {
  static constexpr int kOwn = Kind == Pass::kForward ? 1 : 2, kStages = 256 / HeadDim;
  static constexpr int kPanelBytes = kTile * 128, kTileBytes = HeadDim / 64 * kPanelBytes;

  struct Tail {
    Notes notes[kStages];
    Task tasks[2];
    uint64_t barriers[3][kBarrierBytes / 8];
  };

  static constexpr int kTailOffset = (kOwn + 2 * kStages) * kTileBytes;

 public:
  static constexpr int kBytes = kTailOffset + sizeof(Tail);

  PipelineState own{barriers(0), 1}, first{barriers(1), kStages}, second{barriers(2), kStages};

  // Has every worker call work(count) on each task, which must hand back all of its stages.
  template <typename Work>
  DEVICE void run(const Mapped& p, Work work) {
    if (threadIdx.x == 0) {
      own.initialize(kWorkers), first.initialize(kWorkers), second.initialize(kWorkers);
    }
    __syncthreads();
    if (warpgroup_ == 2) {
      ptx::shrink_registers<kLoaderRegisters>();
      if (threadIdx.x / 32 == kWorkers / 32 && ptx::elect_one()) load_all(p);
    } else {
      ptx::grow_registers<kWorkerRegisters>();
      for (own.wait_until_full(); task().count != Task::kNone; own.advance(), own.wait_until_full())
        work(task().count);
    }
  }

  // It stays until the worker hands back the next one's own tiles.
  DEVICE Task& task() const { return tail().tasks[own.phase()]; }
  DEVICE Notes& notes() const { return tail().notes[first.index()]; }

  // For every worker, since each reads the task and the notes: racecheck does not see one arrive for another.
  // The fence puts those reads before TMA's next writes, which the barrier alone does not.
  DEVICE static void hand_back(const PipelineState& pipe_state) {
    ptx::async_fence();
    ptx::barrier_arrive(pipe_state.empty(pipe_state.index()));
  }

  // Starts scores = own @ other.T, on the first or second tile of each, and the other's tokens from `row` on.
  template <int Count>
  DEVICE void score(float (&scores)[Count], int which, int row = 0) const {
    const uint64_t a = ptx::operand(own_tile(which) + warpgroup_ * 64 * 128),
                   b = ptx::operand(other_tile(which) + row * 128);
    ptx::wgmma_fence();
    ptx::wgmma_anew(T(), scores, a, b);
#pragma unroll
    for (int i = 1; i < HeadDim / 16; ++i) {
      const int offset = (i / 4 * kPanelBytes + i % 4 * 32) / 16;
      ptx::wgmma<false, false>(T(), scores, a + offset, b + offset);
    }
    ptx::wgmma_commit();
  }

  // Starts sums += weights @ other.
  template <int Count>
  DEVICE void add(float (&acc)[HeadDim / 2], uint32_t (&weights)[Count][4], int which, int row = 0) const {
    const uint64_t b = ptx::operand(other_tile(which) + row * 128, 128, kPanelBytes);
    ptx::pin(acc);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Count; ++i) ptx::wgmma<true>(T(), acc, weights[i], b + i * 128);
    ptx::wgmma_commit();
  }

  static cudaError_t start(void (*kernel)(Mapped), const Scheduled& job, const Device& device,
                           cudaStream_t stream) {
    Mapped p = {job};
    const auto describe = [&](TokenMap& map, const void* array, int tokens, int heads) {
      return map.describe({array, 2, p.batch, tokens, heads * HeadDim, tokens, heads * HeadDim}, kTile);
    };
    for (int i = 0; i < 2; ++i) {
      if (i < kOwn) JAXSPARSE_TRY(describe(p.own_maps[i], p.own(i), p.own_tokens(), p.own_heads()));
      JAXSPARSE_TRY(describe(p.other_maps[i], p.other(i), p.other_tokens(), p.other_heads()));
    }
    const int blocks = std::min(device.clusters[1], p.task_capacity());
    return launch(kernel, {stream, blocks, kHopperThreads, kBytes, kHopperShared}, p);
  }

 private:
  DEVICE static Tail& tail() { return *reinterpret_cast<Tail*>(ptx::shared_memory() + kTailOffset); }
  DEVICE static uint32_t barriers(int i) { return ptx::shared_address(tail().barriers[i]); }
  DEVICE static uint32_t own_tile(int i) {
    return ptx::shared_address(ptx::shared_memory()) + i * kTileBytes;
  }

  DEVICE uint32_t other_tile(int which) const {
    return own_tile(kOwn + which * kStages + (which ? second : first).index());
  }

  DEVICE static void load_tile(uint32_t to, const TokenMap& map, int item, Source from,
                               const PipelineState& pipe_state) {
    const uint32_t barrier = pipe_state.full(pipe_state.index());
    const int filled = map.rows(from.token, kTile) * 128;
    ptx::barrier_expect_more(barrier, kTileBytes);
#pragma unroll
    for (int i = 0; i < HeadDim / 64; ++i) {
      const uint32_t panel = to + i * kPanelBytes;
      ptx::load_box(panel, map.at(from.token), {from.head * HeadDim + 64 * i, from.token, item}, barrier,
                    ptx::kEvictNormal);
      if (filled < kPanelBytes) ptx::load_bytes(panel + filled, zero_rows, kPanelBytes - filled, barrier);
    }
  }

  DEVICE static void send(PipelineState& pipe_state) {
    ptx::barrier_arrive(pipe_state.full(pipe_state.index())), pipe_state.advance();
  }

  DEVICE void load_own(const Mapped& p, const Task& next) {
    own.wait_until_empty();
    task() = next;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (next.count > 0)
        load_tile(own_tile(i), p.own_maps[i], next.item, {next.head, next.line * kTile}, own);
    }
    send(own);
  }

  DEVICE void load_first(const Mapped& p, int item, Step step, Source from) {
    first.wait_until_empty();
    const auto load = [&](auto& to, const void* source) {
      ptx::barrier_expect_more(first.full(first.index()), sizeof to);
      ptx::load_bytes(ptx::shared_address(to), source, sizeof to, first.full(first.index()));
    };
    load_tile(other_tile(0), p.other_maps[0], item, from, first);
    if (step.bits >= 0) load(notes().bits, p.bits + int64_t{step.bits} * kTileWords);
    if constexpr (Kind == Pass::kKeys) {
      const int64_t queries = p.statistic(item, from.head, from.token);
      load(notes().lse, p.lse + queries), load(notes().deltas, p.deltas + queries);
    }
    notes().step = step;
    send(first);
  }

  DEVICE void load_all(const Mapped& p) {
    const int first_task = p.first_task();
    for (int index = first_task + blockIdx.x; index < p.task_capacity();
         index = first_task + gridDim.x + atomicAdd(&p.counters->taken, 1)) {
      const Task next = p.tasks[index];
      if (next.count == 0) load_own(p, next);
      Step step = next.first;
#pragma unroll 1
      for (int i = 0; i < next.count; ++i) {
        const Step following = next.steps[min(i + 1, next.count - 1)];
        const Source from = p.source(next, step);
        load_first(p, next.item, step, from);
        // The own tiles are the last to come free in the backward passes, and the second in the forward one.
        if (Kind == Pass::kForward && i == 0) load_own(p, next);
        second.wait_until_empty();
        load_tile(other_tile(1), p.other_maps[1], next.item, from, second);
        send(second);
        if (Kind != Pass::kForward && i == 0) load_own(p, next);
        step = following;
      }
    }
    load_own(p, {0, 0, 0, Task::kNone});
  }

  const int warpgroup_ =
      __shfl_sync(~0u, threadIdx.x / 128, 0);  // which tells the compiler that it is uniform
};

}  // namespace jaxsparse::attention
