// Combines the splits of long lines in a fixed order. The block of each split takes a share of its line's
// results.
#include "attention/fragments.cuh"
#include "common/early_launch.cuh"

namespace jaxsparse::attention {
namespace {

constexpr int kThreads = 512;

template <typename T>
__global__ void __launch_bounds__(kThreads) attention_combine(const Scheduled p) {
  using Four = Vector<float, 4>;
  wait_for_prior_kernel(/*first=*/true);
  if (blockIdx.x < p.first_task()) return;
  const Task task = p.tasks[blockIdx.x];
  const int slot = task.slot - task.split, across = p.padded_dim() / 4, count = p.outputs() * kTile * across;
  const bool forward = p.pass == Pass::kForward;
  for (int i = count * task.split / task.splits + threadIdx.x; i < count * (task.split + 1) / task.splits;
       i += kThreads) {
    const int row = i / across % kTile, column = i % across * 4, output = i >= kTile * across;
    const float* const lse = p.slot_lse + slot * kTile + row;
    float row_lse = forward ? combined_lse(lse, task.splits, kTile) : 0;
    if (row_lse == -INFINITY) row_lse = INFINITY;
    if (forward && column == 0) p.lse[p.statistic(task.item, task.head, task.line * kTile + row)] = row_lse;
    if (task.line * kTile + row >= p.own_tokens() || column >= p.dim(p.summed(output))) continue;
    Four acc = {};
#pragma unroll 4
    for (int split = 0; split < task.splits; ++split) {
      const float weight = forward ? exp2f(lse[split * kTile] - row_lse) : 1;
      const Four more = reinterpret_cast<const Four*>(p.slot_acc(slot + split, 0))[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) acc.at[j] += weight * more.at[j];
    }
    T* const result = static_cast<T*>(output ? p.results[1] : p.results[0]);
    *reinterpret_cast<Vector<uint32_t, 2>*>(result + p.own_offset(task, row, output) + column) = {
        {round_pair<T>(acc.at[0], acc.at[1]), round_pair<T>(acc.at[2], acc.at[3])}};
  }
}

}  // namespace

cudaError_t combine(const Scheduled& p, cudaStream_t stream) {
  return with_half(p.dtype, [&](auto type) {
    // Launched early, it ends later where a line is split.
    return launch(attention_combine<decltype(type)>, {stream, p.split_capacity(), kThreads}, p);
  });
}

}  // namespace jaxsparse::attention
