// The 2:4 CUDA kernels, and the plan that says which one runs a product and how.
#pragma once

#include <vector>

#include "gemm/ragged.h"
#include "gemm/stream_k.h"
#include "semi/cuda_route.h"
#include "semi/transposable.h"

namespace jaxsparse::semi {

enum class Kernel {
  kSplitK,      // Hopper, few and middling tokens
  kPersistent,  // Hopper, many tokens
  kStream,      // portable, few tokens
  kTiled,       // portable, many tokens
  kScalar,      // float32 and float64, few tokens
  kDecoded,     // portable, values of 8 or 4 bits
};

struct Plan {
  Kernel kernel;
  TileShape tile;
  // The parts of k: one for each block of a cluster (kSplitK) or warp of a block (kStream, kScalar).
  int split_k = 1;
  int stages = 0;          // of the pipeline (kSplitK)
  bool multicast = false;  // two blocks on the same tokens load them once for both (kPersistent)
  int tail_split = 1;      // how they divide their last tiles, as gemm/stream_k.h explains
};

// The argument of the portable kernels.
struct TiledMatmul : Matmul {
  Grid grid;

  template <typename Tile>
  cudaError_t prepare(const Matmul& p, cudaStream_t stream) {
    static_cast<Matmul&>(*this) = p;
    return make_grid(&grid, p, n, Tile::kFeatures, Tile::kTokens, /*whole_boxes=*/false, stream);
  }
};

// Whether every row of every operand starts on a multiple of 16 bytes, as TMA and vector loads need.
inline bool rows_aligned(const Matmul& p) {
  return sizes_aligned(p.k, p.n, size_of(p.dtype), size_of(p.values_dtype)) && is_aligned(p.x, 16) &&
         is_aligned(p.values, 16) && is_aligned(p.meta, 16) && is_aligned(p.out.y, 16) &&
         is_aligned(p.groups.scales, 16);
}

// The tiles that each portable kernel is compiled for, from small to large.
const std::vector<TileShape>& stream_tiles();
const std::vector<TileShape>& tiled_tiles();
const std::vector<TileShape>& scalar_tiles();
const std::vector<TileShape>& decoded_tiles();

// Hopper's two kernels, for one kind of values.
struct HopperKernels {
  const std::vector<TileShape>&split_k_tiles, &persistent_tiles;
  cudaError_t (*run)(const Matmul&, const Plan&, const Device&, void* scratch, cudaStream_t);
};

HopperKernels hopper_kernels_16bit();
HopperKernels hopper_kernels_8bit();
HopperKernels hopper_kernels_8bit_groups();
HopperKernels hopper_kernels_4bit();
HopperKernels hopper_kernels(const Matmul& p);

// A tile's block_k is for 16-bit x.
inline int inputs_per_stage(const Matmul& p, const TileShape& tile) {
  return 2 * tile.block_k / size_of(p.dtype);
}

// The persistent kernel divides k into slices of this many inputs.
constexpr int kSliceK = 128;

inline Schedule persistent_schedule(const Matmul& p, const Plan& plan, const Device& device) {
  const int cluster_size = plan.multicast ? 2 : 1;
  return {Grid(p, plan.tile.features * cluster_size, plan.tile.tokens), ceil_div(p.k, kSliceK),
          device.clusters[cluster_size], plan.tail_split};
}

// The scratch memory that a plan needs. It must start on 16 bytes.
int64_t scratch_bytes(const Matmul& p, const Plan& plan, const Device& device);

cudaError_t matmul_stream(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_tiled(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_scalar(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_decoded(const Matmul& p, const Plan& plan, cudaStream_t stream);

// The two other products of a ragged stack of 16-bit values, for Hopper and rows_aligned. The first gives
// y[m, k] = x[m, n] @ w.T. The second gives each matrix's x[rows, k].T @ b[rows, n] at its pattern, in y.
cudaError_t ragged_transposed(const Matmul& p, int tokens, const Device& device, cudaStream_t stream);
cudaError_t ragged_sampled(const Matmul& p, const void* b, const Device& device, cudaStream_t stream);
const std::vector<TileShape>& transposed_tiles();

// Returns the height among these tiles that wastes the least on a ragged product.
int ragged_tokens(const Matmul& p, const std::vector<TileShape>& tiles);

cudaError_t convert(const Convert& p, cudaStream_t stream);
cudaError_t transposable(const Transposable& p, cudaStream_t stream);

// The plans that choose_plan weighs on Hopper, when it has so many bytes of scratch memory.
std::vector<Plan> hopper_plans(const Matmul& p, const Device& device, int64_t scratch_size);

// Depends on nothing but sizes, alignment and the device, so results repeat bit for bit.
Plan choose_plan(const Matmul& p, const Device& device, bool portable, int64_t scratch_size);
cudaError_t matmul(const Matmul& p, const Plan& plan, const Device& device, void* scratch,
                   cudaStream_t stream);

}  // namespace jaxsparse::semi
