// The 2:4 product in float32 and float64, for which there are no 2:4 tensor cores. Takes any shape, and pays
// while the weights' bytes are the cost: for few tokens. A block owns 32 features and its warps split k. A
// subwarp of 8 lanes takes one word (16 of k) at a time, four features a lane. It also holds those 16 inputs
// of each token, and a shuffle fetches the one that a code names.
#include "common/ptx_sm80.cuh"
#include "gemm/epilogue.cuh"
#include "semi/cuda_kernels.h"
#include "semi/sample.cuh"

namespace jaxsparse::semi {
namespace {

constexpr int kMaxWarps = 16;

template <int Tokens>
struct ScalarTile {
  static constexpr int kFeatures = 32, kTokens = Tokens, kBlockK = 64;
};

using Tiles = TileList<ScalarTile<1>, ScalarTile<4>, ScalarTile<8>>;

template <typename Real, typename Tile, bool Aligned>
__global__ void __launch_bounds__(32 * kMaxWarps, 1) semi_matmul_scalar(const TiledMatmul p) {
  constexpr int kTokens = Tile::kTokens;
  char* const shared = ptx::shared_memory();
  const RowTile at = p.grid.row_tile(blockIdx.x);
  if (at.empty()) return;
  const int stored = p.stored(at.matrix);
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, member = threadIdx.x % 8, offset = 4 * member;
  const int features = p.n - at.feature - offset, tokens = min(kTokens, at.end - at.token);
  const Real* values = static_cast<const Real*>(p.values) + p.values_offset(stored) + at.feature + offset;
  const uint16_t* meta = p.meta + p.meta_offset(stored) + at.feature + offset;
  const Real* x = static_cast<const Real*>(p.x) + at.row(p) * p.k;

  Vector<Real, 4> acc[kTokens] = {};
#pragma unroll 1
  for (int step = warp; step < ceil_div(p.k, Tile::kBlockK); step += warps) {
    const int word = 4 * step + threadIdx.x % 32 / 8;
    const auto codes = load<4, Aligned>(meta + int64_t{word} * p.n, word < p.words() ? features : 0);
    Vector<Real, 4> stored[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = 8 * word + i;
      stored[i] = load<4, Aligned>(values + int64_t{row} * p.n, row < p.live_rows() ? features : 0);
    }
    Real inputs[kTokens][2];  // all loads start before the first shuffle waits for one
    const int column = 16 * word + member;
    const Real* next = x + column;
#pragma unroll
    for (int token = 0; token < kTokens; ++token, next += p.k) {
      asm("" : "+l"(next));  // or the compiler keeps an address for each token, and spills
#pragma unroll
      for (int half = 0; half < 2; ++half)
        inputs[token][half] = token < tokens && column + 8 * half < p.k ? __ldg(next + 8 * half) : 0;
    }
#pragma unroll
    for (int j = 0; j < 32; ++j) {
      const int row = j / 4, feature = j % 4;
      const int holder = row / 2 % 2 * 4 + position(codes.words[feature / 2] >> feature % 2 * 16, row);
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        acc[token].at[feature] +=
            stored[row].at[feature] * __shfl_sync(~0u, inputs[token][row / 4], holder, 8);
      }
    }
  }

  const AccTile<Real, Tile::kFeatures> tile = {reinterpret_cast<Real*>(shared)};
  const ColumnSample<4, Aligned> sample(p, stored, at.feature + tile.own_feature());
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      acc[token].at[j] += __shfl_xor_sync(~0u, acc[token].at[j], 8);
      acc[token].at[j] += __shfl_xor_sync(~0u, acc[token].at[j], 16);
    }
    if (threadIdx.x % 32 < 8 && token < tokens) tile.quad(warp * tokens + token, offset) = acc[token];
  }
  __syncthreads();
  tile.template finish_all<Real>(p.out, at.row(p), at.feature, p.n, tokens, warps, sample.broken());
}

template <typename Real, typename Tile>
cudaError_t run(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  TiledMatmul p;
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, stream));
  return launch(
      rows_aligned(p) ? semi_matmul_scalar<Real, Tile, true> : semi_matmul_scalar<Real, Tile, false>,
      {stream, p.grid.count(), 32 * plan.split_k,
       AccTile<Real, Tile::kFeatures>::bytes(plan.split_k * Tile::kTokens)},
      p);
}

}  // namespace

const std::vector<TileShape>& scalar_tiles() { return Tiles::shapes(); }

cudaError_t matmul_scalar(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  // More tokens of float64 do not fit the registers.
  if (p.dtype == DType::kF64) return run<double, ScalarTile<1>>(p, plan, stream);
  return Tiles::with(plan.tile, [&](auto tile) { return run<float, decltype(tile)>(p, plan, stream); });
}

}  // namespace jaxsparse::semi
