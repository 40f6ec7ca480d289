// The portable bitmap products, x @ w and x @ w.T. Each block has a line of tiles to itself.
#include "bitmap/stream.cuh"
#include "gemm/scaled_epilogue.cuh"

namespace jaxsparse::bitmap {
namespace {

using HalfTiles = TileList<StreamTile<8, 8>, StreamTile<16, 8>, StreamTile<32, 6>>;
using TransposedTiles = TileList<StreamTile<8, 8, true>, StreamTile<16, 6, true>, StreamTile<32, 4, true>>;
using FloatTiles = TileList<StreamTile<1, 5>, StreamTile<8, 4>>;

template <typename T, int Size, typename Tile>
__global__ void __launch_bounds__(32 * Tile::kWarps, Tile::kTokens == 32 ? 1 : 2)
    bitmap_matmul_portable(const __grid_constant__ StreamMatmul p) {
  const RowTile at = p.grid.row_tile(blockIdx.x);
  if (at.empty()) return;
  finish_rows(Stream<T, Size, Tile>::run(p, at, 0), p.out, p.outputs(), at,
              min(Tile::kTokens, at.end - at.token), 1, 0);
}

template <typename T, int Size, typename Tile>
cudaError_t run(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  constexpr int kShared = Stream<T, Size, Tile>::kSharedBytes;
  static_assert(kShared <= kPortableShared);
  StreamMatmul p;
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, plan, stream));
  return launch(bitmap_matmul_portable<T, Size, Tile>, {stream, p.grid.count(), 32 * Tile::kWarps, kShared},
                p);
}

}  // namespace

const std::vector<TileShape>& portable_tiles(const Matmul& p) {
  if (p.dtype == DType::kF32) return FloatTiles::shapes();
  return p.transposed ? TransposedTiles::shapes() : HalfTiles::shapes();
}

cudaError_t matmul_portable(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  const auto run_typed = [&](auto tile, auto type, auto size) {
    return run<decltype(type), decltype(size)::value, decltype(tile)>(p, plan, stream);
  };
  if (!p.transposed) return with_stream_types<HalfTiles, FloatTiles>(p, plan, run_typed);
  return TransposedTiles::with(plan.tile, [&](auto tile) { return with_half_types(p, tile, run_typed); });
}

}  // namespace jaxsparse::bitmap
