// The 2:4 CUDA kernels, and the plan that says which one runs a product and how.
#pragma once

#include <vector>

#include "common/device.h"
#include "semi/layout.h"

namespace jaxsparse::semi {

enum class Kernel {
  kSplit,       // Hopper, few and middling tokens
  kPersistent,  // Hopper, many tokens
  kStream,      // portable, few tokens
  kTiled,       // portable, many tokens
  kScalar,      // float32 and float64, few tokens
};

// A block's part of y, and how much of k it takes at a time.
struct TileShape {
  int features, tokens, depth;

  bool operator==(const TileShape& o) const {
    return features == o.features && tokens == o.tokens && depth == o.depth;
  }
};

struct Plan {
  Kernel kernel;
  TileShape tile;
  int split =
      1;  // the parts of k: one per block of a cluster (kSplit) or per warp of a block (kStream, kScalar)
  int stages = 0;       // of the pipeline (kSplit)
  bool paired = false;  // two blocks on the same tokens load them once for both (kPersistent)
};

// Whether every row of every operand starts on a multiple of 16 bytes, as TMA and vector loads need.
inline bool rows_aligned(const Matmul& p) {
  return p.k % 8 == 0 && p.n % 8 == 0 && is_aligned(p.x, 16) && is_aligned(p.values, 16) &&
         is_aligned(p.meta, 16) && is_aligned(p.out.y, 16);
}

// The tiles that each kernel is compiled for, from small to large.
const std::vector<TileShape>& split_tiles();
const std::vector<TileShape>& persistent_tiles();
const std::vector<TileShape>& stream_tiles();
const std::vector<TileShape>& tiled_tiles();
const std::vector<TileShape>& scalar_tiles();

cudaError_t matmul_split(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_persistent(const Matmul& p, const Plan& plan, const Device& device, cudaStream_t stream);
cudaError_t matmul_stream(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_tiled(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_scalar(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t convert(const Convert& p, cudaStream_t stream);

// The plans that choose_plan weighs on Hopper.
std::vector<Plan> hopper_plans(const Matmul& p, const Device& device);

// Depends on nothing but sizes, alignment and the device, so results repeat bit for bit.
Plan choose_plan(const Matmul& p, const Device& device, bool portable);
cudaError_t matmul(const Matmul& p, const Plan& plan, const Device& device, cudaStream_t stream);

}  // namespace jaxsparse::semi
