#include "semi/cuda_kernels.h"

#include <algorithm>
namespace jaxsparse::semi {
constexpr int kMaxStagesHost = 16;

std::vector<Plan> candidate_plans(const Matmul& p, const Device& device, bool portable) {
  std::vector<Plan> plans;
  if (size_of(p.dtype) > 2) return {{Kernel::kScalar}};
  if (portable || !device.hopper || !rows_aligned(p)) {
    for (auto tile : stream_tiles()) for (int w : {4, 8, 12, 16}) plans.push_back({Kernel::kStream, tile, w});
    for (auto tile : tiled_tiles()) plans.push_back({Kernel::kTiled, tile});
    return plans;
  }
  for (Share share : {Share::kNothing, Share::kWeights, Share::kTokens}) {
    for (auto tile : persistent_tiles()) {
      if (share == Share::kWeights && p.m <= tile.tokens) continue;
      plans.push_back({Kernel::kPersistent, tile, 1, 0, share});
    }
    for (auto tile : split_tiles()) {
      if (share == Share::kWeights && (p.m <= tile.tokens || tile.features < 128)) continue;
      if (share == Share::kTokens && tile.tokens < 32) continue;
      const int pair = share == Share::kNothing ? 1 : 2;
      const int stage = round_up(tile.depth * (tile.features * 9 / 8 + 2 * tile.tokens), 1024);
      const int64_t tiles = int64_t{p.matrices} * ceil_div(p.m, tile.tokens) * ceil_div(p.n, tile.features);
      for (int split : {1, 2, 3, 4, 6, 7, 8}) {
        if (split * pair > kMaxCluster) continue;
        const int64_t blocks = tiles * split;
        if (blocks > 700 || (blocks < 90 && p.k > 3000 && split * pair < 8)) continue;
        const int resident = ceil_div(blocks, device.clusters[split * pair] * split * pair);
        int last = 0;
        for (int more : {0, 1, 3}) {
          int stages = std::min(kMaxStagesHost, ((228 * 1024) / (resident + more) - 1280) / stage);
          if (stages < 2 || stages == last) continue;
          last = stages;
          plans.push_back({Kernel::kSplit, tile, split, stages, share});
        }
      }
    }
  }
  return plans;
}

Plan choose_plan(const Matmul& p, const Device& device, bool portable) {
  if (size_of(p.dtype) > 2) return {Kernel::kScalar};
  if (portable || !device.hopper || !rows_aligned(p)) {
    if (p.m <= 16) return {Kernel::kStream, {32, p.m <= 8 ? 8 : 16, 128}, 16};
    return {Kernel::kTiled, {128, 128, 64}};
  }
  if (p.m <= 16) return {Kernel::kSplit, {64, p.m <= 8 ? 8 : 16, 128}, p.n <= 4096 ? 4 : p.n <= 8192 ? 2 : 1, 6};
  return {Kernel::kPersistent, {256, 128, 64}, 1, 0, Share::kTokens};
}

cudaError_t matmul(const Matmul& p, const Plan& plan, const Device& device, cudaStream_t stream) {
  switch (plan.kernel) {
    case Kernel::kSplit:
      return matmul_split(p, plan, stream);
    case Kernel::kPersistent:
      return matmul_persistent(p, plan, device, stream);
    case Kernel::kStream:
      return matmul_stream(p, plan, stream);
    case Kernel::kTiled:
      return matmul_tiled(p, plan, stream);
    case Kernel::kScalar:
      return matmul_scalar(p, stream);
  }
  return cudaErrorInvalidValue;
}

}  // namespace jaxsparse::semi
