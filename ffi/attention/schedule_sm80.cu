// Turns a mask's table of tiles into the steps and tasks of one pass.
#include "attention/cuda_kernels.h"
#include "attention/masks.cuh"
#include "common/early_launch.cuh"

namespace jaxsparse::attention {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32;

// A warp lists the steps of each line. Most of a long line is empty, so it first looks for the tiles that may
// not be.
__global__ void __launch_bounds__(kThreads, 1) attention_list_steps(const __grid_constant__ Scheduled p) {
  constexpr int kBatch = 8;
  wait_for_prior_kernel(/*first=*/true);
  const int list = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (list >= p.lists()) return;
  if (list == 0 && lane == 0) *p.counters = {};
  const int line = list % p.lines, head = list / p.lines % p.list_heads, item = list / p.lines / p.list_heads;
  const auto mask_at = [&](int position) {
    return HeadMask(p, item, p.by_key() ? head * p.group.value + position / p.row_count : head);
  };
  const auto row_at = [&](int position) { return p.by_key() ? position % p.row_count : line; };
  const auto column_at = [&](int position) { return p.by_key() ? line : position; };
  int length = 0;
  for (int first = lane; first - lane < p.width; first += 32 * kBatch) {
    int codes[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = first + 32 * i;
      codes[i] = at < p.width ? mask_at(at).rough_code(row_at(at), column_at(at)) : kEmpty;
    }
    uint32_t runs = 0;  // a bit for each 32 tiles that may hold a step
#pragma unroll
    for (int i = 0; i < kBatch; ++i) runs |= uint32_t{__ballot_sync(~0u, codes[i] != kEmpty) != 0} << i;
    for (; runs; runs &= runs - 1) {
      const int at = first + 32 * (__ffs(runs) - 1);
      const Step step = at < p.width ? mask_at(at).step(at, row_at(at), column_at(at)) : Step{at, kEmpty};
      const uint32_t live = __ballot_sync(~0u, step.bits != kEmpty);
      if (step.bits != kEmpty)
        p.steps[int64_t{list} * p.width + length + __popc(live & ((1u << lane) - 1))] = step;
      length += __popc(live);
    }
  }
  if (lane == 0) p.lengths[list] = length;
}

// Returns how many matrices form a section, among whose lines the longest go first. What those walk along
// must fit in L2. If all have one mask, and its middle line is as narrow as a window, that lets more of them
// run side by side. Neighbouring heads then read neighbouring memory, and the mask's bits while L2 still has
// them.
DEVICE int section_size(const Scheduled& p) {
  constexpr int kEnough = 16;
  const int whole = 1 + p.cached_tokens / p.other_tokens(), middle = p.lines / 2, length = p.lengths[middle];
  if (whole >= min(kEnough, p.matrices()) || p.lists() > p.lines || length < 2) return whole;
  const Step* const steps = p.steps + int64_t{middle} * p.width;
  // The first step may be far from the others, on global tokens.
  const int span = p.source({}, steps[length - 1]).token - p.source({}, steps[1]).token + 2 * kTile;
  return max(whole, min(kEnough, p.cached_tokens / span));
}

// A warp writes the tasks of each list, for up to 32 of the matrices that share it. A matrix's steps, end to
// end, are divided evenly among its slots, and a long line takes the slots that end in it.
__global__ void __launch_bounds__(kThreads) attention_list_tasks(const __grid_constant__ Scheduled p) {
  wait_for_prior_kernel(/*first=*/true);
  const int index = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int list = index % p.lists(), first_sharer = index / p.lists() * 32;
  const int sharers = min(32, p.sharers() - first_sharer);
  if (sharers <= 0) return;
  const int line = list % p.lines, lists = list - line, mask = list / p.lines;
  const int length = p.lengths[list], section = section_size(p);
  int start = 0, total = 0, rank = 0;
#pragma unroll 4
  for (int other = lane; other < p.lines; other += 32) {
    const int its = p.lengths[lists + other];
    total += its, start += other < line ? its : 0, rank += its > length || (its == length && other < line);
  }
  start = __reduce_add_sync(~0u, start), total = __reduce_add_sync(~0u, total);
  rank = __reduce_add_sync(~0u, rank);

  const int each = p.slots ? max(p.least, ceil_div(total, p.slots)) : p.width;
  const int splits = length / each < 2 ? 1 : (start + length) / each - start / each;
  const auto matrix_of = [&](int sharer) {
    if (p.list_batch > 1) return mask * p.sharers() + first_sharer + sharer;
    return (first_sharer + sharer) * p.list_heads + mask;
  };
  const auto task = [&](int matrix, int split) -> Task {
    const int item = matrix / p.own_heads(), head = matrix % p.own_heads();
    const int begin = int64_t{length} * split / splits, end = int64_t{length} * (split + 1) / splits;
    const Step* const steps = p.steps + int64_t{list} * p.width + begin;
    const int slot = matrix * p.slots + start / each + split;
    return {item,  head, line,           end - begin,    length ? *steps : Step{},
            steps, slot, int16_t(split), int16_t(splits)};
  };
  for (int i = lane; splits > 1 && i < sharers * splits; i += 32)
    p.tasks[p.split_capacity() - 1 - atomicAdd(&p.counters->splits, 1)] =
        task(matrix_of(i / splits), i % splits);
  if (lane >= sharers) return;
  const int matrix = matrix_of(lane), before = matrix / section * section,
            together = min(section, p.matrices() - before);
  p.tasks[p.split_capacity() + before * p.lines + rank * together + matrix - before] =
      splits == 1 ? task(matrix, 0) : Task{0, 0, line, Task::kNone};
}

}  // namespace

cudaError_t schedule(const Scheduled& p, const Device& device, cudaStream_t stream) {
  JAXSPARSE_TRY(
      launch(attention_list_steps, early(device, {stream, ceil_div(p.lists(), kWarps), kThreads}), p));
  const int warps = p.lists() * ceil_div(p.sharers(), 32);
  return launch(attention_list_tasks, early(device, {stream, ceil_div(warps, kWarps), kThreads}), p);
}

}  // namespace jaxsparse::attention
