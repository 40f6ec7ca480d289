// Follows each pass, and does nothing unless that has found a result that is not finite.
#include "attention/cuda_kernels.h"
#include "attention/repair.cuh"
#include "common/early_launch.cuh"

namespace jaxsparse::attention {
namespace {

constexpr int kWarps = 16, kMostBlocks = 128;

template <typename T>
__global__ void __launch_bounds__(32 * kWarps) attention_repair(const __grid_constant__ Scheduled p) {
  wait_for_prior_kernel(/*first=*/false);
  if (!p.counters->spoiled) return;
  const int64_t rows = p.own_row(p.batch, 0, 0);
  for (int64_t i = blockIdx.x * kWarps + threadIdx.x / 32; i < rows * p.outputs(); i += gridDim.x * kWarps) {
    const int64_t token = i % rows / p.own_heads();
    repair_row<T>(p, i / rows, token / p.own_tokens(), token % p.own_tokens(), i % p.own_heads());
  }
}

}  // namespace

cudaError_t repair(const Scheduled& p, const Device& device, cudaStream_t stream) {
  const int64_t blocks = least<int64_t>(kMostBlocks, ceil_div(p.own_row(p.batch, 0, 0), kWarps));
  return with_half(p.dtype, [&](auto type) {
    return launch(attention_repair<decltype(type)>, early(device, {stream, blocks, 32 * kWarps}), p);
  });
}

}  // namespace jaxsparse::attention
