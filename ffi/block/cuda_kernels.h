// The block CUDA kernels, and the plan that says which one runs a product.
#pragma once

#include "block/cuda_route.h"
#include "block/layout.h"
#include "gemm/tile_scheduler.h"

namespace jaxsparse::block {

enum class Kernel {
  kPersistent,  // Hopper, many tokens
  kSplitK,      // Hopper, few and middling tokens
  kSegments,    // Hopper, the sampled product
  kTiled,       // portable tensor cores
  kGeneral,     // any dtype, block and orientation
};

// In a sampled product (SDDMM), a tile's features and tokens are the columns and rows of all its squares side
// by side, and its block_k counts tokens.
struct Plan {
  Kernel kernel;
  TileShape tile = {};     // kGeneral picks its own
  int split_k = 1;         // the blocks of a cluster, among which kSplitK divides a strip
  int stages = 0;          // of kSplitK's pipeline
  bool multicast = false;  // two blocks of kPersistent on the same features load their values once for both
};

// The tiles that each kernel is compiled for, from small to large.
const std::vector<TileShape>& persistent_tiles();
const std::vector<TileShape>& split_k_tiles();
const std::vector<TileShape>& segment_tiles();
const std::vector<TileShape>& tiled_tiles();
const std::vector<TileShape>& sampled_tiles();

inline int64_t cuda_scratch_bytes(const Matmul& p) { return cuda_scratch_bytes(p.matrices, p.n); }

cudaError_t matmul_persistent(const Matmul& p, const Plan& plan, const Device& device, void* scratch,
                              cudaStream_t stream);
cudaError_t matmul_split_k(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t sampled_segments(const Sampled& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_tiled(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_general(const Matmul& p, cudaStream_t stream);
cudaError_t sampled_tiled(const Sampled& p, const Plan& plan, cudaStream_t stream);
cudaError_t sampled_general(const Sampled& p, cudaStream_t stream);

// The plans that choose_plan weighs on Hopper. There are none for blocks that its kernels do not take.
std::vector<Plan> hopper_plans(const Matmul& p, const Device& device);

// The plans to check, with the general one first.
std::vector<Plan> every_plan(const Matmul& p, const Device& device);
std::vector<Plan> every_plan(const Sampled& p, const Device& device);

// Depend on nothing but sizes, alignment and the device, so results repeat bit for bit.
Plan choose_plan(const Matmul& p, const Device& device, bool portable);
Plan choose_plan(const Sampled& p, const Device& device, bool portable);

cudaError_t matmul(const Matmul& p, const Plan& plan, const Device& device, void* scratch,
                   cudaStream_t stream);
cudaError_t sampled(const Sampled& p, const Plan& plan, cudaStream_t stream);

// Whether each row of a dense array starts on a multiple of 16 bytes, as TMA and cp.async need.
inline bool rows_aligned(const void* data, const Extent& extent, DType dtype) {
  return is_aligned(data, 16) &&
         (extent.tokens_last ? extent.tokens : extent.features) % (16 / size_of(dtype)) == 0;
}

}  // namespace jaxsparse::block
