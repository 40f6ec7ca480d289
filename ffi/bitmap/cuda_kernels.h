// The bitmap CUDA kernels, and the plan that says which one runs a product and how.
#pragma once

#include <vector>

#include "bitmap/cuda_route.h"
#include "bitmap/layout.h"
#include "gemm/ragged.h"

namespace jaxsparse::bitmap {

enum class Kernel {
  kPortable,  // any shape, and x @ w.T
  kStream,    // Hopper, few tokens
  kTiled,     // Hopper, middling tokens
};

struct Plan {
  Kernel kernel;
  TileShape tile;           // its block_k is what all of a block's warps take in one step
  int split_k = 1;          // on Hopper, the blocks of a cluster
  int stages = 0;           // of kTiled's pipeline
  bool prefetches = false;  // kStream asks L2 for a tile a turn before it copies it
};

// How many blocks of kStream, with so many warps and values of that size, fit a multiprocessor.
constexpr int most_stream_blocks(int warps, int values_size) {
  return (values_size == 4 ? 12 : values_size == 2 ? 20 : 16) / warps;
}

// How many blocks of kTiled have registers on one multiprocessor.
constexpr int most_tiled_blocks(const TileShape& tile) {
  return tile.features * tile.block_k == 4 * kTileEntries && tile.tokens <= 64 ? 2 : 1;
}

// Whether TMA can load x, the bits and the values.
inline bool rows_aligned(const Matmul& p) {
  return sizes_aligned(p.k, p.n) && is_aligned(p.x, 16) && is_aligned(p.values, 16) && is_aligned(p.bits, 16);
}

// The tiles that each kernel is compiled for, from few tokens to many.
const std::vector<TileShape>& stream_tiles(const Matmul& p);
const std::vector<TileShape>& tiled_tiles();
const std::vector<TileShape>& portable_tiles(const Matmul& p);

// How many stages of kTiled fit if so many blocks share a multiprocessor.
int tiled_stages(const Matmul& p, const TileShape& tile, int blocks);

cudaError_t matmul_stream(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_tiled(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t matmul_portable(const Matmul& p, const Plan& plan, cudaStream_t stream);
cudaError_t convert(const Convert& p, cudaStream_t stream);

// The plans that choose_plan weighs on Hopper.
std::vector<Plan> hopper_plans(const Matmul& p, const Device& device);

// Depends on nothing but sizes, alignment and the device, so results repeat bit for bit.
Plan choose_plan(const Matmul& p, const Device& device, bool portable);
cudaError_t matmul(const Matmul& p, const Plan& plan, cudaStream_t stream);

}  // namespace jaxsparse::bitmap
