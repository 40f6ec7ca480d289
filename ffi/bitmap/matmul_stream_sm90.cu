// The bitmap product x @ w on Hopper, for few tokens. A weight has too few strips to occupy the GPU, so the
// blocks of a cluster share one, and add their sums in a fixed order.
#include "bitmap/stream.cuh"
#include "gemm/split_k_epilogue.cuh"

namespace jaxsparse::bitmap {
namespace {

using HalfTiles = TileList<StreamTile<8, 2>, StreamTile<8, 4>, StreamTile<8, 5>, StreamTile<8, 8>,
                           StreamTile<8, 16>, StreamTile<16, 8>>;
using FloatTiles = TileList<StreamTile<1, 4>, StreamTile<8, 4>>;

template <typename T, int Size, typename Tile>
__global__ void __launch_bounds__(32 * Tile::kWarps, most_stream_blocks(Tile::kWarps, Size))
    bitmap_matmul_stream(const __grid_constant__ StreamMatmul p) {
  const int part = blockIdx.x % p.split_k;
  const RowTile at = p.grid.row_tile(blockIdx.x / p.split_k);
  if (at.empty()) return;
  if (threadIdx.x < kStrip) prefetch_numbers(p.out, at.matrix, at.feature + threadIdx.x, p.n);
  const auto sums = Stream<T, Size, Tile>::run(p, at, part);
  const SplitKEpilogue<float, kStrip, Tile::kTokens, 32 * Tile::kWarps> epilogue(p.out, {p.m, p.n}, at, 0);
  epilogue.finish(sums, part, p.split_k);
}

}  // namespace

const std::vector<TileShape>& stream_tiles(const Matmul& p) {
  return p.dtype == DType::kF32 ? FloatTiles::shapes() : HalfTiles::shapes();
}

cudaError_t matmul_stream(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  return with_stream_types<HalfTiles, FloatTiles>(matmul, plan, [&](auto tile, auto type, auto size) {
    using Tile = decltype(tile);
    using T = decltype(type);
    constexpr int kSize = decltype(size)::value;
    StreamMatmul p;
    JAXSPARSE_TRY(p.prepare<Tile>(matmul, plan, stream));
    return launch(bitmap_matmul_stream<T, kSize, Tile>,
                  {stream, p.grid.count() * plan.split_k, 32 * Tile::kWarps,
                   Stream<T, kSize, Tile>::kSharedBytes, kHopperShared, plan.split_k},
                  p);
  });
}

}  // namespace jaxsparse::bitmap
