// Turns a mask's table of tiles into the steps and tasks of one pass.
#include "attention/cuda_kernels.h"
#include "attention/masks.cuh"
#include "common/early_launch.cuh"

namespace jaxsparse::attention {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32;

// A warp lists the steps of each line.
__global__ void __launch_bounds__(kThreads) attention_list_steps(const __grid_constant__ Scheduled p) {
  constexpr int kBatch = 4;
  wait_for_prior_kernel(/*first=*/true);
  const int list = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (list >= p.lists()) return;
  if (list == 0 && lane == 0) *p.counters = {};
  const int line = list % p.lines, head = list / p.lines % p.list_heads, item = list / p.lines / p.list_heads;
  const auto step_at = [&](int position) -> Step {
    if (position >= p.width) return {position, kEmpty};
    const int query_head = p.by_key() ? head * p.group.value + position / p.row_count : head;
    const int row = p.by_key() ? position % p.row_count : line, column = p.by_key() ? line : position;
    return HeadMask(p, item, query_head).step(position, row, column);
  };
  int length = 0;
  for (int first = 0; first < p.width; first += 32 * kBatch) {
    Step steps[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) steps[i] = step_at(first + 32 * i + lane);
#pragma unroll
    for (const Step step : steps) {
      const uint32_t live = __ballot_sync(~0u, step.bits != kEmpty);
      if (step.bits != kEmpty)
        p.steps[int64_t{list} * p.width + length + __popc(live & ((1u << lane) - 1))] = step;
      length += __popc(live);
    }
  }
  if (lane == 0) p.lengths[list] = length;
}

// A warp writes the tasks of each line of each matrix. A matrix's steps, end to end, are divided evenly among
// its slots, and a long line takes the slots that end in it.
__global__ void __launch_bounds__(kThreads) attention_list_tasks(const Scheduled p) {
  wait_for_prior_kernel(/*first=*/true);
  const int index = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int matrix = index / p.lines, line = index % p.lines;
  if (matrix >= p.matrices()) return;
  const int item = matrix / p.own_heads(), head = matrix % p.own_heads();
  const int lists = ((p.list_batch > 1 ? item : 0) * p.list_heads + (p.list_heads > 1 ? head : 0)) * p.lines;
  const int length = p.lengths[lists + line];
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
  const auto task = [&](int split) -> Task {
    const int begin = int64_t{length} * split / splits, end = int64_t{length} * (split + 1) / splits;
    const Step* const steps = p.steps + int64_t{lists + line} * p.width + begin;
    const int slot = matrix * p.slots + start / each + split;
    return {item,  head, line,           end - begin,    length ? *steps : Step{},
            steps, slot, int16_t(split), int16_t(splits)};
  };
  for (int split = lane; splits > 1 && split < splits; split += 32)
    p.tasks[p.split_capacity() - 1 - atomicAdd(&p.counters->splits, 1)] = task(split);
  if (lane > 0) return;
  const int before = matrix / p.section * p.section, together = min(p.section, p.matrices() - before);
  p.tasks[p.split_capacity() + before * p.lines + rank * together + matrix - before] =
      splits == 1 ? task(0) : Task{item, head, line, Task::kNone};
}

}  // namespace

cudaError_t schedule(const Scheduled& p, const Device& device, cudaStream_t stream) {
  JAXSPARSE_TRY(
      launch(attention_list_steps, early(device, {stream, ceil_div(p.lists(), kWarps), kThreads}), p));
  return launch(attention_list_tasks,
                early(device, {stream, ceil_div(p.matrices() * p.lines, kWarps), kThreads}), p);
}

}  // namespace jaxsparse::attention
