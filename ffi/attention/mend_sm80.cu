// Adds up the pieces of long lines, in order. The block of each piece takes a share of its line's results.
#include "attention/cuda_kernels.h"
#include "common/elements.cuh"

namespace jaxsparse::attention {
namespace {

constexpr int kThreads = 512;

// Of one row of the forward pass, from those of its pieces. It is -infinity if they are all empty.
DEVICE float joint_log_sum(const float* log_sums, int pieces) {
  float top = -INFINITY, sum = 0;
#pragma unroll 4
  for (int i = 0; i < pieces; ++i) top = fmaxf(top, log_sums[i * kTile]);
  if (top == -INFINITY) top = 0;
#pragma unroll 4
  for (int i = 0; i < pieces; ++i) sum += exp2f(log_sums[i * kTile] - top);
  return top + log2f(sum);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) attention_mend(const Scheduled p) {
  using Four = Vector<float, 4>;
  if (blockIdx.x < p.first_task()) return;
  const Task task = p.tasks[blockIdx.x];
  const int slot = task.slot - task.piece, across = p.depth / 4, count = p.outputs() * kTile * across;
  const bool forward = p.pass == Pass::kForward;
  for (int i = count * task.piece / task.pieces + threadIdx.x; i < count * (task.piece + 1) / task.pieces;
       i += kThreads) {
    const int row = i / across % kTile, column = i % across * 4;
    const float* const log_sums = p.slot_log_sums + slot * kTile + row;
    float log_sum = forward ? joint_log_sum(log_sums, task.pieces) : 0;
    if (log_sum == -INFINITY) log_sum = INFINITY;
    if (forward && column == 0)
      p.log_sums[p.statistic(task.item, task.head, task.line * kTile + row)] = log_sum;
    if (task.line * kTile + row >= p.own_tokens()) continue;
    Four sums = {};
#pragma unroll 4
    for (int piece = 0; piece < task.pieces; ++piece) {
      const float weight = forward ? exp2f(log_sums[piece * kTile] - log_sum) : 1;
      const Four more = reinterpret_cast<const Four*>(p.slot_sums(slot + piece, 0))[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums.at[j] += weight * more.at[j];
    }
    T* const result = static_cast<T*>(i < kTile * across ? p.results[0] : p.results[1]);
    *reinterpret_cast<Vector<uint32_t, 2>*>(result + p.own_offset(task, row) + column) = {
        {round_pair<T>(sums.at[0], sums.at[1]), round_pair<T>(sums.at[2], sums.at[3])}};
  }
}

}  // namespace

cudaError_t mend(const Scheduled& p, cudaStream_t stream) {
  return with_half(p.dtype, [&](auto type) {
    return launch(attention_mend<decltype(type)>, {stream, p.piece_room(), kThreads}, p);
  });
}

}  // namespace jaxsparse::attention
