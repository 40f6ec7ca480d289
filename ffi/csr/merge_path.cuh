// A block's merge-path tile, and how its threads add up the rows in it.
#pragma once

#include "common/early_launch.cuh"
#include "csr/cuda_kernels.h"

namespace jaxsparse::csr {

constexpr int kWarps = kThreads / 32;

// Moves anything between lanes, given a function that moves one word.
template <typename E, typename Move>
DEVICE E shuffled(const E& own, Move move) {
  auto words = bit_cast<Vector<uint32_t, sizeof(E) / 4>>(own);
#pragma unroll
  for (uint32_t& word : words.at) word = move(word);
  return bit_cast<E>(words);
}

struct Task {
  int matrix, part, path_tile;
};

// A job as it is launched. Tiles count fastest, so those that run together read the same part of the tokens.
template <typename Work>
struct Planned : Work, Plan {
  Divisor path_tiles, parts;
  int length;  // of a tile
  int64_t tasks;

  Planned(const Work& job, Plan plan, int count)
      : Work(job), Plan(plan), parts(count), length(plan.path_tile()) {
    path_tiles = Divisor(job.path_tiles(length));
    tasks = std::min(double(job.matrices) * count * path_tiles.value, 0x1p40);  // too many never launch
  }

  DEVICE Task task(int i) const { return {i / path_tiles / parts, i / path_tiles % parts, i % path_tiles}; }
  DEVICE int64_t number(Task task) const { return int64_t{task.matrix} * path_tiles.value + task.path_tile; }
};

struct Step {
  int row;  // counted from the tile's first
  uint32_t entry;
  bool ends;  // its row, and so is no entry
  bool live;  // it is an entry of a row
};

class MergePathTile {
  static constexpr int kWords = kMaxPathTile / 32;

  struct alignas(16) Shared {
    uint32_t ends[kWords + 1];  // a bit for each step that ends a row
    int before[kWords + 1];     // how many the words before have
    int low;
    bool warp_ends[kWarps];
  };

 public:
  static constexpr int kBytes = sizeof(Shared);

  const Rows rows;
  const uint32_t first_step;
  const int length;
  int first_row;

  // The whole block calls this.
  DEVICE MergePathTile(const Rows& pattern, int path_tile, int steps)
      : rows(pattern), first_step(uint32_t(path_tile) * steps), length(steps) {
    if (threadIdx.x <= kWords) shared().ends[threadIdx.x] = 0;
    if (threadIdx.x < 32) search();
    __syncthreads();
    mark_ends();
    if (threadIdx.x < 32) count_ends();
    __syncthreads();
  }

  // The shared memory that is left for the kernel.
  template <typename E>
  DEVICE static E* memory() {
    return reinterpret_cast<E*>(ptx::shared_memory() + kBytes);
  }

  DEVICE int rows_ended() const { return shared().before[kWords]; }

  DEVICE Step step(int i) const {
    const uint32_t word = shared().ends[i / 32];
    const int row = shared().before[i / 32] + __popc(word & ((1u << i % 32) - 1));
    const uint32_t entry = first_step + i - first_row - row;
    const bool ends = word >> i % 32 & 1;
    return {row, entry, ends, !ends && first_row + row < rows.rows && entry < rows.nse};
  }

  // A bit for each of 32 steps, which is set if it ends a row.
  DEVICE uint32_t ends_from(int i) const {
    return (uint64_t{shared().ends[i / 32 + 1]} << 32 | shared().ends[i / 32]) >> i % 32;
  }

  // Calls use(i, step, load(entry, step)) on each step, with Batch loads under way in each thread. A step
  // that is not live loads some other entry, so that no load waits behind a branch.
  template <int Batch, typename Load, typename Use>
  DEVICE void stage(Load load, Use use) const {
#pragma unroll 1
    for (int first = threadIdx.x; first < length; first += Batch * kThreads) {
      Step steps[Batch];
      decltype(load(0, Step())) loaded[Batch];
#pragma unroll
      for (int j = 0; j < Batch; ++j) steps[j] = step(min(first + j * kThreads, length - 1));
#pragma unroll
      for (int j = 0; j < Batch; ++j)
        loaded[j] = load(least<uint32_t>(steps[j].entry, rows.nse - 1), steps[j]);
#pragma unroll
      for (int j = 0; j < Batch; ++j) {
        if (first + j * kThreads < length) use(first + j * kThreads, steps[j], loaded[j]);
      }
    }
  }

  // The whole block calls this, once each group has been through its items. `tail` is what a group has of the
  // row that it leaves open, and `ended` whether it ended any. Returns what earlier groups have of its first
  // row, and completes `tail` likewise. `scratch` holds a vector for each lane of one group of each warp.
  template <typename S, int Count, typename Op>
  DEVICE static Vector<S, Count> carry(Vector<S, Count>& tail, bool ended, int lanes, S none, Op op,
                                       Vector<S, Count>* scratch) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, own = lane & (lanes - 1);
    const unsigned ends = __ballot_sync(~0u, ended), earlier = ends & ~0u >> (31 - lane);
    const int reach = lane - (earlier ? (31 - __clz(earlier)) & -lanes : 0);
    const auto from_below = [](S item, int distance) {
      return shuffled(item, [&](uint32_t word) { return __shfl_up_sync(~0u, word, distance); });
    };
    for (int distance = lanes; distance < 32; distance *= 2) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const S other = from_below(tail.at[i], distance);
        if (distance <= reach) tail.at[i] = op(other, tail.at[i]);
      }
    }
    if (lane >= 32 - lanes) scratch[warp * lanes + own] = tail;
    if (lane == 0) shared().warp_ends[warp] = ends;
    __syncthreads();
    Vector<S, Count> carried;
#pragma unroll
    for (int i = 0; i < Count; ++i) carried.at[i] = none;
    for (int other = warp - 1; other >= 0; --other) {
      const Vector<S, Count> more = scratch[other * lanes + own];
#pragma unroll
      for (int i = 0; i < Count; ++i) carried.at[i] = op(more.at[i], carried.at[i]);
      if (shared().warp_ends[other]) break;
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (!earlier) tail.at[i] = op(carried.at[i], tail.at[i]);
      const S neighbour = from_below(tail.at[i], lanes & 31);
      if (lane >= lanes) carried.at[i] = neighbour;
    }
    return carried;
  }

 private:
  DEVICE static Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

  // A warp calls this. Narrows the first row down to a choice of kThreads.
  DEVICE void search() const {
    uint32_t low = 0;
    for (int left = rows.rows; left > kThreads;) {
      left = ceil_div(left, 32);
      const uint32_t probe = low + (threadIdx.x + 1) * left - 1;
      low += left * __popc(__ballot_sync(~0u, probe < rows.rows && rows.last_step(probe) < first_step));
    }
    if (threadIdx.x == 0) shared().low = low;
  }

  DEVICE void mark_ends() {
    const auto last_step = [&](int row) { return row < rows.rows ? rows.last_step(row) : ~0u; };
    const auto mark = [&](uint32_t step) {
      const uint32_t i = step - first_step;
      if (i < length) atomicOr(shared().ends + i / 32, 1u << i % 32);
      return step < first_step + length;
    };
    const int low = shared().low, own = low + threadIdx.x;
    const uint32_t first = last_step(own), second = last_step(own + kThreads);
    mark(first);
    bool more = mark(second);
    for (int row = own + 2 * kThreads; more && row < own + kThreads + length; row += 2 * kThreads) {
      const uint32_t steps[] = {last_step(row), last_step(row + kThreads)};
      mark(steps[0]), more = mark(steps[1]);
    }
    first_row = low + __syncthreads_count(first < first_step);
  }

  // A warp calls this.
  DEVICE static void count_ends() {
    constexpr int kEach = kWords / 32;
    int counts[kEach], own = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) counts[i] = own, own += __popc(shared().ends[threadIdx.x * kEach + i]);
    int total = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = __shfl_up_sync(~0u, total, distance);
      if (threadIdx.x >= distance) total += other;
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) shared().before[threadIdx.x * kEach + i] = total - own + counts[i];
    if (threadIdx.x == 31) shared().before[kWords] = total;
  }
};

struct Add {
  template <typename S>
  DEVICE S operator()(S a, S b) const {
    return a + b;
  }
};

// Calls fn with a value of the float type that dtype names.
template <typename Fn>
auto with_float(DType dtype, Fn fn) {
  return dtype == DType::kF32 ? fn(float{}) : dtype == DType::kF64 ? fn(double{}) : with_half(dtype, fn);
}

// Makes NaN of `count` results from `offset` on, as thread `thread` of `threads`.
DEVICE void fill_nan(const Job& p, int64_t offset, int64_t count, int64_t thread, int64_t threads) {
  const int halves = size_of(p.result_dtype) / 2;
  uint16_t* const to = static_cast<uint16_t*>(p.result) + offset * halves;
#pragma unroll 1
  for (int64_t i = thread; i < count * halves; i += threads) to[i] = 0xFFFF;
}

// Rounds a sum into a result of operands T.
template <typename T>
DEVICE void put(const Job& p, int64_t offset, AccType<T> sum) {
  if (sizeof(T) == 2 && p.result_dtype == p.dtype) {
    static_cast<T*>(p.result)[offset] = T(sum);
  } else {
    static_cast<AccType<T>*>(p.result)[offset] = sum;
  }
}

}  // namespace jaxsparse::csr
