// The 2:4 CUDA kernels, and the plan that says which one runs a product and how.
#pragma once

#include <vector>

#include "common/tiles.h"
#include "semi/tiles.h"

namespace jaxsparse::semi {

enum class Kernel {
  kSplit,       // Hopper, few and middling tokens
  kPersistent,  // Hopper, many tokens
  kStream,      // portable, few tokens
  kTiled,       // portable, many tokens
  kScalar,      // float32 and float64, few tokens
  kByteSplit,   // the rest take 8-bit values
  kBytePersistent,
  kByteTiled,
};

struct Plan {
  Kernel kernel;
  TileShape tile;
  // The parts of k: one for each block of a cluster (split kernels) or warp of a block (kStream, kScalar).
  int split = 1;
  int stages = 0;       // of the pipeline (split kernels)
  bool paired = false;  // two blocks on the same tokens load them once for both (persistent kernels)
};

// The argument of the portable kernels.
struct TiledMatmul : Matmul {
  Grid grid;
};

// Whether every row of every operand starts on a multiple of 16 bytes, as TMA and vector loads need.
inline bool rows_aligned(const Matmul& p) {
  return p.k % (size_of(p.dtype) == 1 ? 16 : 8) == 0 && p.n % (size_of(p.values_dtype) == 1 ? 16 : 8) == 0 &&
         is_aligned(p.x, 16) && is_aligned(p.values, 16) && is_aligned(p.meta, 16) && is_aligned(p.out.y, 16);
}

// The tiles that each kernel is compiled for, from small to large.
const std::vector<TileShape>& split_tiles();
const std::vector<TileShape>& persistent_tiles();
const std::vector<TileShape>& stream_tiles();
const std::vector<TileShape>& tiled_tiles();
const std::vector<TileShape>& scalar_tiles();
const std::vector<TileShape>& byte_split_tiles();  // these three count their depth in bytes of x
const std::vector<TileShape>& byte_persistent_tiles();
const std::vector<TileShape>& byte_tiled_tiles();

cudaError_t matmul_split(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_persistent(const Matmul& p, const Plan& plan, const Device& device, cudaStream_t stream);
cudaError_t matmul_stream(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_tiled(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_scalar(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_byte_split(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_byte_persistent(const Matmul& p, const Plan& plan, const Device& device,
                                   cudaStream_t stream);
cudaError_t matmul_byte_tiled(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t convert(const Convert& p, cudaStream_t stream);
cudaError_t two_way(const TwoWay& p, cudaStream_t stream);

// The plans that choose_plan weighs on Hopper.
std::vector<Plan> hopper_plans(const Matmul& p, const Device& device);

// For 8-bit values, those plans and the choice.
std::vector<Plan> byte_hopper_plans(const Matmul& p, const Device& device);
Plan choose_byte_plan(const Matmul& p, const Device& device, bool portable);

// Depends on nothing but sizes, alignment and the device, so results repeat bit for bit.
Plan choose_plan(const Matmul& p, const Device& device, bool portable);
cudaError_t matmul(const Matmul& p, const Plan& plan, const Device& device, cudaStream_t stream);

}  // namespace jaxsparse::semi
