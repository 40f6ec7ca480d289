// The 2:4 product in float32 and float64, for which there are no 2:4 tensor cores. Takes any shape, and pays
// while the weights' bytes are the cost: for few tokens.
// A block owns 32 features. Each team of 8 lanes takes every so-many-th word of k, four features a lane,
// expands each group in registers and multiplies it by every token of the block.
#include <algorithm>

#include "common/epilogue.cuh"
#include "semi/tiles.cuh"

namespace jaxsparse::semi {
namespace {

constexpr int kFeatures = 32, kWarps = 12;

template <typename Real, int Tokens, bool Aligned>
__global__ void __launch_bounds__(32 * kWarps) semi_matmul_scalar(const TiledMatmul p) {
  extern __shared__ __align__(16) char shared[];
  const Place at = p.grid.place(blockIdx.x);
  const int offset = threadIdx.x % 8 * 4, features = p.n - at.feature - offset,
            tokens = min(Tokens, p.m - at.token);
  const Real* values = static_cast<const Real*>(p.values) + p.values_offset(at.matrix) + at.feature + offset;
  const uint16_t* meta = p.meta + p.meta_offset(at.matrix) + at.feature + offset;
  const Real* x = static_cast<const Real*>(p.x) + at.row(p) * p.k;

  Vector<Real, 4> sums[Tokens] = {};
  for (int word = threadIdx.x / 8; word < p.words(); word += 4 * kWarps) {
    const auto codes = load<4, Aligned>(meta + int64_t{word} * p.n, features);
    Vector<Real, 4> stored[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = 8 * word + i;
      stored[i] = load<4, Aligned>(values + int64_t{row} * p.n, row < p.live_rows() ? features : 0);
    }
#pragma unroll
    for (int group = 0; group < 4; ++group) {
      const int column = 16 * word + 4 * group;
      Real w[4][4];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        w[i / 4][i % 4] = entry(stored[2 * group].at[i % 4], stored[2 * group + 1].at[i % 4],
                                codes.at[i % 4] >> 4 * group, i / 4);
      }
#pragma unroll
      for (int token = 0; token < Tokens; ++token) {
        const auto inputs =
            load<4, Aligned>(x + int64_t{token} * p.k + column, token < tokens ? p.k - column : 0);
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[token].at[i % 4] += inputs.at[i / 4] * w[i / 4][i % 4];
      }
    }
  }

  const SumTile<Real, kFeatures> tile = {reinterpret_cast<Real*>(shared)};
#pragma unroll
  for (int token = 0; token < Tokens; ++token) {
#pragma unroll
    for (Real& sum : sums[token].at) {
      sum += __shfl_xor_sync(~0u, sum, 8);
      sum += __shfl_xor_sync(~0u, sum, 16);
    }
    if (threadIdx.x % 32 < 8 && token < tokens)
      tile.quad(threadIdx.x / 32 * tokens + token, offset) = sums[token];
  }
  __syncthreads();
  tile.template finish_all<Real>(p.out, at.row(p), at.feature, p.n, tokens, kWarps);
}

template <typename Real, int Tokens>
cudaError_t run(const Matmul& matmul, cudaStream_t stream) {
  const TiledMatmul p = {matmul, Grid(matmul, kFeatures, Tokens)};
  return launch(
      rows_aligned(p) ? semi_matmul_scalar<Real, Tokens, true> : semi_matmul_scalar<Real, Tokens, false>,
      {stream, p.grid.count(), 32 * kWarps, SumTile<Real, kFeatures>::bytes(kWarps * std::min(p.m, Tokens))},
      p);
}

}  // namespace

cudaError_t matmul_scalar(const Matmul& p, cudaStream_t stream) {
  if (p.dtype == DType::kF64) return run<double, 1>(p, stream);
  if (p.m == 1) return run<float, 1>(p, stream);
  return p.m <= 4 ? run<float, 4>(p, stream) : run<float, 8>(p, stream);
}

}  // namespace jaxsparse::semi
