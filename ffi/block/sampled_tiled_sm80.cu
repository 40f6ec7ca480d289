// The sampled block product on tensor cores, for 16-bit operands and blocks whose sides are multiples of 16.
// A block of threads owns a square of one stored block and runs through all tokens, so every one has the same
// work, whatever the pattern. Neighbours follow a line of the walk, and find its operand in L2.
#include <algorithm>

#include "block/cuda_kernels.h"
#include "block/fragments.cuh"
#include "common/copy.cuh"
#include "gemm/scaled_epilogue.cuh"

namespace jaxsparse::block {
namespace {

// The warps form a grid of Down x Across, and Parts such grids split each stage's tokens. An operand's stage
// is [Side][BlockK] or [BlockK][Side], as it lies in memory. Rows are padded against bank conflicts.
template <int Side, int BlockK, int Down, int Across, int Parts, int Stages>
struct SampledTile {
  static constexpr int kFeatures = Side, kTokens = Side, kSide = Side, kBlockK = BlockK, kParts = Parts,
                       kStages = Stages;
  static constexpr int kAcross = Across, kWarps = Down * Across, kThreads = 32 * kWarps * Parts;
  static constexpr int kRows = Side / Down, kColumns = Side / Across;  // of a warp
  static constexpr int kSidePitch = 2 * BlockK + 16, kPitchAlongK = 2 * Side + 16;
  static constexpr int kOperand = std::max(Side * kSidePitch, BlockK* kPitchAlongK);
  static constexpr int kShared = std::max(Stages * 2 * kOperand, AccTile<float, Side>::bytes(Parts* Side));
  static_assert(kShared <= kPortableShared);
};

using Tiles = TileList<SampledTile<32, 64, 1, 1, 4, 4>, SampledTile<64, 64, 2, 1, 2, 4>,
                       SampledTile<128, 32, 4, 2, 1, 4>>;

struct TiledSampled : Sampled {
  Divisor across, tiles;  // of a block
  bool a_aligned, b_aligned;
};

// Copies a stage of an operand from `at` on. Only `features` of it exist.
template <typename Tile>
DEVICE void fill(char* to, const void* data, const Extent& extent, TileCoord at, int features, bool aligned) {
  const uint16_t* from = static_cast<const uint16_t*>(data) + extent.offset(at);
  const int tokens = min(Tile::kBlockK, extent.tokens - at.token);
  if (extent.tokens_last) {
    copy_bytes<Tile::kSide, 2 * Tile::kBlockK, Tile::kSidePitch, Tile::kThreads>(
        to, from, int64_t{2} * extent.tokens, features, 2 * tokens, aligned);
  } else {
    copy_bytes<Tile::kBlockK, 2 * Tile::kSide, Tile::kPitchAlongK, Tile::kThreads>(
        to, from, int64_t{2} * extent.features, tokens, 2 * features, aligned);
  }
}

template <typename Tile, int Count>
DEVICE void load_squares(uint32_t (&to)[Count][4], uint32_t operand, bool tokens_last, int feature,
                         int token) {
  const auto load = [&](bool k_major) {
    const int pitch = k_major ? Tile::kSidePitch : Tile::kPitchAlongK;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int first = feature + 16 * i;
      load_square(to[i],
                  Pitched{operand + (k_major ? first * pitch + 2 * token : token * pitch + 2 * first), pitch},
                  k_major);
    }
  };
  tokens_last ? load(true) : load(false);
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1) block_sampled_tiled(const TiledSampled p) {
  char* const shared = ptx::shared_memory();
  const int number = blockIdx.x / p.tiles, matrix = number / p.walk.blocks;
  const int top = blockIdx.x % p.tiles / p.across * Tile::kSide,
            left = blockIdx.x % p.tiles % p.across * Tile::kSide;
  const Sampled::Block block = p.block(matrix, number % p.walk.blocks);
  const int rows = min(Tile::kSide, block.rows - top), columns = min(Tile::kSide, block.columns - left);
  const int warp = threadIdx.x / 32 % Tile::kWarps, part = threadIdx.x / 32 / Tile::kWarps;
  const int row = warp / Tile::kAcross * Tile::kRows, column = warp % Tile::kAcross * Tile::kColumns;

  // Columns are mma's rows, as features are in the other kernels.
  float acc[Tile::kColumns / 16][Tile::kRows / 8][4] = {};
  pipelined<Tile::kStages>(
      rows > 0 && columns > 0 ? ceil_div(p.m, Tile::kBlockK) : 0,
      [&](int index, int step) {
        char* stage = shared + 2 * index * Tile::kOperand;
        fill<Tile>(stage, p.a, p.a_extent(), {matrix, step * Tile::kBlockK, block.row + top}, rows,
                   p.a_aligned);
        fill<Tile>(stage + Tile::kOperand, p.b, p.b_extent(),
                   {matrix, step * Tile::kBlockK, block.column + left}, columns, p.b_aligned);
      },
      [&](int index, int) {
        const uint32_t stage = ptx::shared_address(shared) + 2 * index * Tile::kOperand;
#pragma unroll
        for (int token = 0; token < Tile::kBlockK; token += 16 * Tile::kParts) {
          uint32_t a[Tile::kRows / 16][4], b[Tile::kColumns / 16][4];
          load_squares<Tile>(a, stage, p.a_tokens_last, row, token + 16 * part);
          load_squares<Tile>(b, stage + Tile::kOperand, p.b_tokens_last, column, token + 16 * part);
#pragma unroll
          for (int i = 0; i < Tile::kColumns / 16; ++i) {
#pragma unroll
            for (int j = 0; j < Tile::kRows / 8; ++j)
              ptx::mma<T>(acc[i][j], b[i], a[j / 2][j % 2], a[j / 2][j % 2 + 2]);
          }
        }
      });

  const AccTile<float, Tile::kSide> tile = {reinterpret_cast<float*>(shared)};
  const int q = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < Tile::kColumns / 16; ++i) {
#pragma unroll
    for (int j = 0; j < Tile::kRows / 8; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {  // overhang is zero even where the other operand holds NaN
        if (row + 8 * j + 2 * t + e % 2 >= rows || column + 16 * i + q + e / 2 * 8 >= columns)
          acc[i][j][e] = 0;
      }
      tile.put_fragment(part * Tile::kSide + row + 8 * j, column + 16 * i, acc[i][j]);
    }
  }
  __syncthreads();
  finish_tile(tile, p.output(block), {p.height, p.width}, {0, top, left}, p.width, Tile::kSide, Tile::kParts,
              all_broken_if(block.broken));
}

template <typename T, typename Tile>
cudaError_t run(const Sampled& s, cudaStream_t stream) {
  const int across = ceil_div(s.width, Tile::kSide), tiles = across * ceil_div(s.height, Tile::kSide);
  const TiledSampled p = {s, Divisor(across), Divisor(tiles), rows_aligned(s.a, s.a_extent(), s.dtype),
                          rows_aligned(s.b, s.b_extent(), s.dtype)};
  return launch(block_sampled_tiled<T, Tile>,
                {stream, int64_t{p.matrices} * p.walk.blocks * tiles, Tile::kThreads, Tile::kShared}, p);
}

}  // namespace

const std::vector<TileShape>& sampled_tiles() { return Tiles::shapes(); }

cudaError_t sampled_tiled(const Sampled& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_half(p.dtype, [&](auto type) { return run<decltype(type), decltype(tile)>(p, stream); });
  });
}

}  // namespace jaxsparse::block
