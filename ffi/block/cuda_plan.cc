// Which kernel runs a block product. The rules are reasoned from memory traffic, not measured.
#include <algorithm>

#include "block/cuda_kernels.h"

namespace jaxsparse::block {
namespace {

bool suits_persistent(const Matmul& p, const TileShape& tile) {
  const bool along_depth = p.depth_last && !p.x_tokens_last;  // the only way that wgmma reads 8 bits
  return p.dtype == p.values_dtype && (size_of(p.dtype) == 2 || (size_of(p.dtype) == 1 && along_depth)) &&
         p.depth % tile.depth == 0 && p.width % tile.features == 0 &&
         rows_aligned(p.x, p.x_extent(), p.dtype) && is_aligned(p.values, 16) &&
         int64_t{p.matrices} * p.walk.blocks <= kMaxDimension;
}

bool suits_tiled(const Matmul& p) {
  return size_of(p.dtype) <= 2 && p.dtype != DType::kF8 && p.depth % 16 == 0 && p.width % 16 == 0 &&
         !p.x_tokens_last && !p.y_tokens_last;
}

// The largest tile that is not mostly empty and still occupies the GPU, or else the smallest.
Plan tiled_plan(const Matmul& p, const Device& device) {
  const auto& tiles = tiled_tiles();
  const auto useful = std::find_if(tiles.rbegin(), tiles.rend() - 1, [&](const TileShape& tile) {
    const double blocks =
        double(p.matrices) * ceil_div(p.m, tile.tokens) * p.walk.lines * ceil_div(p.width, tile.features);
    return (tile.tokens / 2 < p.m || tile.tokens == 16) &&
           (tile.features / 2 < p.width || tile.features == 32) && blocks >= device.multiprocessors;
  });
  return {Kernel::kTiled, *useful};
}

}  // namespace

std::vector<Plan> every_plan(const Matmul& p, const Device& device, bool portable) {
  std::vector<Plan> plans = {{Kernel::kGeneral}};
  for (const TileShape& tile : tiled_tiles()) {
    if (suits_tiled(p)) plans.push_back({Kernel::kTiled, tile});
  }
  for (const TileShape& tile : persistent_tiles()) {
    if (device.hopper && !portable && suits_persistent(p, tile)) plans.push_back({Kernel::kPersistent, tile});
  }
  return plans;
}

std::vector<Plan> every_plan(const Sampled& p) {
  std::vector<Plan> plans = {{Kernel::kGeneral}};
  for (const TileShape& tile : sampled_tiles()) {
    if (size_of(p.dtype) == 2 && p.height % 16 == 0 && p.width % 16 == 0)
      plans.push_back({Kernel::kTiled, tile});
  }
  return plans;
}

Plan choose_plan(const Matmul& p, const Device& device, bool portable) {
  const Plan last = every_plan(p, device, portable).back();
  if (!suits_tiled(p)) return last;
  if (last.kernel == Kernel::kPersistent && p.m > last.tile.tokens / 2 &&
      Grid(p, kGroupFeatures, last.tile.tokens).count() >= 0.6 * device.multiprocessors) {
    return last;
  }
  return tiled_plan(p, device);
}

Plan choose_plan(const Sampled& p) {
  const std::vector<Plan> plans = every_plan(p);
  if (plans.size() == 1) return plans.front();
  return *std::find_if(plans.rbegin(), plans.rend() - 2, [&](const Plan& plan) {
    return plan.tile.tokens / 2 < p.height && plan.tile.features / 2 < p.width;
  });
}

cudaError_t matmul(const Matmul& p, const Plan& plan, const Device& device, void* scratch,
                   cudaStream_t stream) {
  if (plan.kernel == Kernel::kPersistent) return matmul_persistent(p, plan, device, scratch, stream);
  return plan.kernel == Kernel::kTiled ? matmul_tiled(p, plan, stream) : matmul_general(p, stream);
}

cudaError_t sampled(const Sampled& p, const Plan& plan, cudaStream_t stream) {
  return plan.kernel == Kernel::kTiled ? sampled_tiled(p, plan, stream) : sampled_general(p, stream);
}

}  // namespace jaxsparse::block
