// What the Hopper passes share. One block stays on each multiprocessor. One of its threads takes tasks from a
// queue and has TMA load their tiles, and two warpgroups each work on 64 of a task's tokens.
#pragma once

#include "attention/fragments.cuh"
#include "common/early_launch.cuh"
#include "common/wgmma.cuh"
#include "gemm/pipeline_state.cuh"

namespace jaxsparse::attention {

constexpr int kHopperThreads = kWorkers + 128, kLoaderRegisters = 40, kWorkerRegisters = 232;

// What the rows past the last token are loaded from. Their weights are zero, but zero times a stale NaN is
// not.
static __device__ Vector<uint32_t, 4> zero_rows[kTile * 128 / 16];

// Describes [batch, tokens, heads, features] to TMA, which fills the features past a head's last with zeros.
// As in gemm/token_map.h, no box hangs over the last token.
class HeadMap {
 public:
  cudaError_t describe(const void* array, int batch, int tokens, int heads, int features, int box_rows) {
    const Stack stack = {array, 2, batch * tokens, heads, features, heads, features, /*across=*/true};
    tokens_ = tokens;
    if (tokens >= box_rows) JAXSPARSE_TRY(make_map(&full_, stack, box_rows));
    return tokens % box_rows ? make_map(&last_, stack, tokens % box_rows) : cudaSuccess;
  }

  // Loads so many tokens, in panels of 64 features.
  template <int Rows, int Dim>
  DEVICE void load(uint32_t to, int item, Source from, uint32_t barrier) const {
    const int rows = min(max(tokens_ - from.token, 0), Rows);
    ptx::barrier_expect_more(barrier, Rows * Dim * 2);
#pragma unroll
    for (int i = 0; i < Dim / 64; ++i) {
      const uint32_t panel = to + i * Rows * 128;
      if (rows > 0)
        ptx::load_box(panel, rows == Rows ? full_ : last_, {64 * i, from.head, item * tokens_ + from.token},
                      barrier, ptx::kEvictNormal);
      if (rows < Rows) ptx::load_bytes(panel + rows * 128, zero_rows, (Rows - rows) * 128, barrier);
    }
  }

  // Asks L2 for a whole tile of tokens.
  template <int Dim>
  DEVICE void prefetch(int item, Source from) const {
    if (tokens_ - from.token < kTile) return;
#pragma unroll
    for (int i = 0; i < Dim / 64; ++i)
      ptx::prefetch_box(full_, {64 * i, from.head, item * tokens_ + from.token});
  }

 private:
  CUtensorMap full_, last_;
  int tokens_;
};

struct Mapped : Scheduled {
  HeadMap own_maps[2], other_maps[2];
};

// What a stage brings beside its first tile.
struct alignas(16) Notes {
  uint32_t bits[kTileWords];
  int32_t query_labels[kTile], key_labels[kTile];
  float lse[kTile], deltas[kTile];  // where the step's tokens are queries
  Step step;
  Source from;  // of the stage's tokens
};

// Each thread has its own copy, with its own places in the rings. For the widest heads, a stage has part of a
// step.
template <typename T, int Dim, Pass Kind>
class Pipeline {
  static constexpr bool kByKey = is_by_key(Kind);
  static constexpr int kOwn = count_owned(Kind), kStages = Dim == 64 ? 4 : 2;

 public:
  static constexpr int kRows = Dim < kMostHeadDim ? kTile : 64 / kOwn;  // of a stage

 private:
  static constexpr int kOwnBytes = kTile * Dim * 2, kOtherBytes = kRows * Dim * 2;

  struct Tail {
    Notes notes[kStages];
    Task tasks[2];
    uint64_t barriers[3][kBarrierBytes / 8];
  };

  static constexpr int kTailOffset = kOwn * kOwnBytes + 2 * kStages * kOtherBytes;

 public:
  static constexpr int kBytes = kTailOffset + sizeof(Tail);

  PipelineState own{barriers(0), 1}, first{barriers(1), kStages}, second{barriers(2), kStages};

  // Has every worker call work(count) on each task, which must hand back all of those stages.
  template <typename Work>
  DEVICE void run(const Mapped& p, Work work) {
    if (threadIdx.x == 0) {
      own.initialize(kWorkers), first.initialize(kWorkers), second.initialize(kWorkers);
    }
    __syncthreads();
    wait_for_prior_kernel(/*first=*/true);
    if (warpgroup_ == 2) {
      ptx::shrink_registers<kLoaderRegisters>();
      if (threadIdx.x / 32 == kWorkers / 32 && ptx::elect_one()) load_all(p);
    } else {
      ptx::grow_registers<kWorkerRegisters>();
      for (own.wait_until_full(); task().count != Task::kNone; own.advance(), own.wait_until_full())
        work(task().count * (kTile / kRows));
    }
  }

  // It stays until the worker hands back the next one's own tiles.
  DEVICE Task& task() const { return tail().tasks[own.phase()]; }
  DEVICE Notes& notes() const { return tail().notes[first.index()]; }

  // The column in its tile of the stage's first token.
  DEVICE int column() const { return kRows == kTile ? 0 : notes().from.token % kTile; }

  DEVICE TileMask<kByKey> mask() const {
    const Notes& n = notes();
    return {n.step, n.bits, kByKey ? n.key_labels : n.query_labels, kByKey ? n.query_labels : n.key_labels};
  }

  DEVICE Scorer<T, kByKey> scorer(const Attention& p) const {
    return Scorer<T, kByKey>::of_tile(p, task().item, kByKey ? notes().from.head : task().head,
                                      task().line * kTile, notes().from.token);
  }

  // For every worker, since each reads the task and the notes.
  DEVICE static void hand_back(const PipelineState& pipe_state) {
    arrive_after_reads(pipe_state.empty(pipe_state.index()));
  }

  // Starts scores = own @ other.T, on the first or second tile of each, and the other's tokens from `row` on.
  template <int Count>
  DEVICE void score(float (&scores)[Count], int which, int row = 0) const {
    const uint64_t a = ptx::operand(own_tile(which) + warpgroup_ * 64 * 128),
                   b = ptx::operand(other_tile(which) + row * 128);
    ptx::wgmma_fence();
    ptx::wgmma_anew(T(), scores, a, b);
#pragma unroll
    for (int i = 1; i < Dim / 16; ++i)
      ptx::wgmma<false, false>(T(), scores, a + i / 4 * kTile * 8 + i % 4 * 2,
                               b + i / 4 * kRows * 8 + i % 4 * 2);
    ptx::wgmma_commit();
  }

  // Starts sums += weights @ other.
  template <int Count>
  DEVICE void add(float (&acc)[Dim / 2], uint32_t (&weights)[Count][4], int which, int row = 0) const {
    const uint64_t b = ptx::operand(other_tile(which) + row * 128, 128, kRows * 128);
    ptx::pin(acc);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Count; ++i) ptx::wgmma<true>(T(), acc, weights[i], b + i * 128);
    ptx::wgmma_commit();
  }

  static cudaError_t start(void (*kernel)(Mapped), const Scheduled& job, const Device& device,
                           cudaStream_t stream) {
    Mapped p = {job};
    for (int i = 0; i < 2; ++i) {
      if (i < kOwn)
        JAXSPARSE_TRY(
            p.own_maps[i].describe(p.own(i), p.batch, p.own_tokens(), p.own_heads(), p.dim(i), kTile));
      JAXSPARSE_TRY(
          p.other_maps[i].describe(p.other(i), p.batch, p.other_tokens(), p.other_heads(), p.dim(i), kRows));
    }
    const int blocks = std::min(device.clusters[1], p.task_capacity());
    return launch(kernel, early(device, {stream, blocks, kHopperThreads, kBytes, kHopperShared}), p);
  }

 private:
  DEVICE static Tail& tail() { return *reinterpret_cast<Tail*>(ptx::shared_memory() + kTailOffset); }
  DEVICE static uint32_t barriers(int i) { return ptx::shared_address(tail().barriers[i]); }
  DEVICE static uint32_t own_tile(int i) { return ptx::shared_address(ptx::shared_memory()) + i * kOwnBytes; }

  DEVICE uint32_t other_tile(int which) const {
    return own_tile(kOwn) + (which * kStages + (which ? second : first).index()) * kOtherBytes;
  }

  DEVICE static void send(PipelineState& pipe_state) {
    ptx::barrier_arrive(pipe_state.full(pipe_state.index())), pipe_state.advance();
  }

  DEVICE void load_own(const Mapped& p, int index) {
    const Task next = p.tasks[index];
    own.wait_until_empty();
    task() = next;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (next.count > 0)
        p.own_maps[i].load<kTile, Dim>(own_tile(i), next.item, {next.head, next.line * kTile}, own.full(0));
    }
    send(own);
  }

  DEVICE void load_first(const Mapped& p, const Task& task, Step step, Source from) {
    first.wait_until_empty();
    const uint32_t barrier = first.full(first.index());
    const auto load = [&](auto& to, const void* source) {
      ptx::barrier_expect_more(barrier, sizeof to);
      ptx::load_bytes(ptx::shared_address(to), source, sizeof to, barrier);
    };
    p.other_maps[0].load<kRows, Dim>(other_tile(0), task.item, from, barrier);
    if (step.bits >= 0) load(notes().bits, p.mask.bits + int64_t{step.bits} * kTileWords);
    if (step.labelled) {
      const int head = kByKey ? from.head : task.head, other = from.token / kTile;
      const Planes<Labels>&queries = p.mask.query_labels, &keys = p.mask.key_labels;
      load(notes().query_labels,
           queries.data + queries.plane(task.item, head) * p.rows() + (kByKey ? other : task.line));
      load(notes().key_labels,
           keys.data + keys.plane(task.item, head) * p.columns() + (kByKey ? task.line : other));
    }
    if constexpr (kByKey) {
      const int64_t queries = p.statistic(task.item, from.head, from.token / kTile * kTile);
      load(notes().lse, p.lse + queries), load(notes().deltas, p.deltas + queries);
    }
    notes().step = step, notes().from = from;
    send(first);
  }

  // The next task is fetched while the last stage of this one waits for its place, so that its loads follow
  // at once.
  DEVICE void load_all(const Mapped& p) {
    constexpr int kParts = kTile / kRows;
    const int first_task = p.first_task();
    const auto take = [&] { return first_task + gridDim.x + atomicAdd(&p.counters->taken, 1); };
    const auto fetch = [&](int index) { return p.tasks[min(index, p.task_capacity() - 1)]; };
    int index = first_task + blockIdx.x;
    for (Task next = fetch(index); index < p.task_capacity();) {
      if (next.count <= 0) {
        if (next.count == 0) load_own(p, index);
        next = fetch(index = take());
        continue;
      }
      const int item = next.item, own_index = index, parts = next.count * kParts;
      // The own tiles are the second to come free in the forward pass, and the last in the backward ones.
#pragma unroll
      for (int i = 0; Kind != Pass::kForward && i < kOwn; ++i)
        p.own_maps[i].prefetch<Dim>(item, {next.head, next.line * kTile});
#pragma unroll 1
      for (int i = 0; i < parts; ++i) {
        const bool last = i == parts - 1;
        if (last) index = take();
        const Step following = next.steps[min(i + 1, parts - 1) / kParts];
        Source from = p.source(next, next.first);
        from.token += i % kParts * kRows;
        load_first(p, next, next.first, from);
        if (Kind == Pass::kForward && i == 0) load_own(p, own_index);
        if (last) {
          next = fetch(index);
        } else {
          next.first = following;
        }
        second.wait_until_empty();
        p.other_maps[1].load<kRows, Dim>(other_tile(1), item, from, second.full(second.index()));
        send(second);
        if (Kind != Pass::kForward && i == 0) load_own(p, own_index);
      }
    }
    own.wait_until_empty();
    task().count = Task::kNone;
    send(own);
  }

  const int warpgroup_ =
      __shfl_sync(~0u, threadIdx.x / 128, 0);  // which tells the compiler that it is uniform
};

}  // namespace jaxsparse::attention
