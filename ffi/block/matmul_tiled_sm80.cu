// The portable block product on tensor cores, for blocks whose sides are multiples of 16 and features last.
// A block of threads owns a strip of one block column. It divides the column's blocks into slices 16 deep,
// and cp.async joins several slices into each stage. With many tokens the warps split those; with few they
// split the slices, so that most of a column is in flight at once.
#include <algorithm>

#include "block/cuda_kernels.h"
#include "block/fragments.cuh"
#include "common/copy.cuh"
#include "gemm/scaled_epilogue.cuh"

namespace jaxsparse::block {
namespace {

template <int Features, int Tokens, int Slices, int Parts, int TokenWarps, int Stages>
struct PortableTile {
  static constexpr int kFeatures = Features, kTokens = Tokens, kBlockK = 16 * Slices, kSlices = Slices,
                       kParts = Parts;
  static constexpr int kWarpTokens = Tokens / TokenWarps, kThreads = 32 * Parts * TokenWarps,
                       kStages = Stages;
};

using Tiles = TileList<PortableTile<32, 16, 8, 8, 1, 4>, PortableTile<64, 16, 8, 8, 1, 4>,
                       PortableTile<32, 64, 4, 2, 2, 4>, PortableTile<64, 64, 4, 2, 2, 4>,
                       PortableTile<32, 128, 4, 1, 4, 3>, PortableTile<64, 128, 4, 1, 4, 3>>;

// Where a slice lies. The block looks up one for each thread at a time, so a stage waits for no index.
struct Slice {
  int value, input,
      block_k;  // its offset in the matrix's values, its first feature of x, and what is not overhang
};

// T is the type of x, and W of the same size as the values. A stage is x[Tokens][block_k], then
// values[block_k][Features] or values[Features][block_k]. Rows are padded against bank conflicts.
template <typename T, typename W, typename Tile>
struct Stage {
  static constexpr int kXPitch = Tile::kBlockK * sizeof(T) + 16, kValues = Tile::kTokens * kXPitch;
  static constexpr int kPitchAlongK = Tile::kFeatures * sizeof(W) + 16,
                       kFeaturePitch = Tile::kBlockK * sizeof(W) + 16;
  static constexpr int kBytes =
      kValues + std::max(Tile::kBlockK * kPitchAlongK, Tile::kFeatures* kFeaturePitch);
  static constexpr int kSlices =
      std::max(Tile::kStages * kBytes, AccTile<float, Tile::kFeatures>::bytes(Tile::kParts* Tile::kTokens));
  static constexpr int kShared = kSlices + Tile::kThreads * sizeof(Slice);
  static_assert(kShared <= kPortableShared);

  using Acc = AccType<T>[Tile::kFeatures / 16][Tile::kWarpTokens / 8][4];

  // Copies `rows` rows that run along k, so each across all the slices.
  template <typename E, int Rows, int Pitch>
  DEVICE static void fill_rows(char* to, const E* from, int Slice::* start, const Slice* slices, int stride,
                               int rows, bool aligned) {
    constexpr int kAcross = Tile::kSlices * sizeof(E), kPiece = 16 / sizeof(E);
    const int piece = threadIdx.x % kAcross, skipped = piece % sizeof(E) * kPiece;
    const Slice slice = slices[piece / sizeof(E)];
#pragma unroll 4
    for (int row = threadIdx.x / kAcross; row < Rows; row += Tile::kThreads / kAcross) {
      copy_piece(to + row * Pitch + 16 * piece,
                 reinterpret_cast<const char*>(from + int64_t{row} * stride + slice.*start + skipped),
                 row < rows ? (slice.block_k - skipped) * int{sizeof(E)} : 0, aligned);
    }
  }

  // Multiplies slice s into the warp's sums, which start at `token`.
  DEVICE static void multiply(Acc& acc, const char* stage, int s, int token, bool k_last, bool fp8) {
    const int lane = threadIdx.x % 32, q = lane / 4, t = lane % 4;
    const char* x = stage + token * kXPitch + 16 * s * sizeof(T);
    uint32_t b[Tile::kWarpTokens / 16][4];
#pragma unroll
    for (int j = 0; j < Tile::kWarpTokens / 8; ++j) {
      if constexpr (sizeof(T) == 1) {
        b[j / 2][j % 2] = *reinterpret_cast<const uint32_t*>(x + (8 * j + q) * kXPitch + 4 * t);
      } else if (j % 2 == 0) {
        load_square(b[j / 2], Pitched{ptx::shared_address(x) + 8 * j * kXPitch, kXPitch},
                    /*k_major=*/true);
      }
    }
#pragma unroll
    for (int i = 0; i < Tile::kFeatures / 16; ++i) {
      const int pitch = k_last ? kFeaturePitch : kPitchAlongK;
      const char* corner =
          stage + kValues + 16 * (k_last ? i : s) * pitch + 16 * (k_last ? s : i) * sizeof(W);
      uint32_t a[4];
      const Pitched square = {ptx::shared_address(corner), pitch};
      if constexpr (sizeof(W) == 2) {
        load_square(a, square, k_last);
      } else if constexpr (sizeof(T) == 2) {
        load_widened_square<T>(a, square, k_last, fp8);
      } else {
        load_square_8bit(a[0], a[1], square, k_last);
      }
#pragma unroll
      for (int j = 0; j < Tile::kWarpTokens / 8; ++j) {
        if constexpr (sizeof(T) == 1) {
          ptx::mma(acc[i][j], a[0], a[1], b[j / 2][j % 2]);
        } else {
          ptx::mma<T>(acc[i][j], a, b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
        }
      }
    }
  }
};

struct TiledMatmul : Matmul {
  Grid grid;               // over strips, as if each were one feature
  Divisor across, slices;  // the strips of a block, and its slices
  bool x_aligned, values_aligned;
};

template <typename T, typename W, typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, 2) block_matmul_tiled(const TiledMatmul p) {
  using Layout = Stage<T, W, Tile>;
  char* const shared = ptx::shared_memory();
  Slice* const slices = reinterpret_cast<Slice*>(shared + Layout::kSlices);
  TileCoord at = p.grid.tile_coord(blockIdx.x);
  const int column = at.feature / p.across, offset = at.feature % p.across * Tile::kFeatures;
  const int features = min(Tile::kFeatures, p.live_width(column) - offset);
  if (features <= 0) return;
  at.feature = column * p.width + offset;
  const int first = p.walk.start(at.matrix, column),
            total = max(0, p.walk.start(at.matrix, column + 1) - first) * p.slices.value;
  const bool broken = p.walk.broken(at.matrix);
  const int part = threadIdx.x / 32 % Tile::kParts,
            token = threadIdx.x / 32 / Tile::kParts * Tile::kWarpTokens;
  const T* x = static_cast<const T*>(p.x) + at.row(p) * p.k;
  const W* values =
      static_cast<const W*>(p.values) + p.block_offset(at.matrix, 0) + offset * (p.k_last ? p.block_k : 1);

  const auto fill = [&](int index, int step) {
    char* stage = shared + index * Layout::kBytes;
    const Slice* own = slices + step * Tile::kSlices;
    if (p.k_last) {
      Layout::template fill_rows<W, Tile::kFeatures, Layout::kFeaturePitch>(
          stage + Layout::kValues, values, &Slice::value, own, p.block_k, features, p.values_aligned);
    } else {
      constexpr int kSliceThreads = Tile::kThreads / Tile::kSlices;
      const int s = threadIdx.x / kSliceThreads;
      copy_bytes<16, Tile::kFeatures * sizeof(W), Layout::kPitchAlongK, kSliceThreads>(
          stage + Layout::kValues + 16 * s * Layout::kPitchAlongK, values + own[s].value,
          int64_t{p.width} * sizeof(W), own[s].block_k, features * sizeof(W), p.values_aligned);
    }
    Layout::template fill_rows<T, Tile::kTokens, Layout::kXPitch>(stage, x, &Slice::input, own, p.k,
                                                                  p.m - at.token, p.x_aligned);
  };

  typename Layout::Acc acc = {};
  for (int done = 0; done < total; done += Tile::kThreads) {
    Slice slice = {};
    if (const int mine = done + threadIdx.x; mine < total) {
      const int i = first + mine / p.slices, d = mine % p.slices * 16, row = p.walk.crossing(at.matrix, i);
      slice = {int(p.block_offset(0, p.walk.stored(at.matrix, i))) + d * (p.k_last ? 1 : p.width),
               row * p.block_k + d, min(16, p.live_k(row) - d)};
    }
    slices[threadIdx.x] = slice;
    __syncthreads();
    pipelined<Tile::kStages>(ceil_div(min(Tile::kThreads, total - done), Tile::kSlices), fill,
                             [&](int index, int) {
                               const auto multiply = [&](bool k_last) {
#pragma unroll
                                 for (int s = 0; s < Tile::kSlices; s += Tile::kParts)
                                   Layout::multiply(acc, shared + index * Layout::kBytes, s + part, token,
                                                    k_last, p.values_dtype == DType::kF8);
                               };
                               p.k_last ? multiply(true) : multiply(false);
                             });
  }

  const AccTile<AccType<T>, Tile::kFeatures> tile = {reinterpret_cast<AccType<T>*>(shared)};
#pragma unroll
  for (int i = 0; i < Tile::kFeatures / 16; ++i) {
#pragma unroll
    for (int j = 0; j < Tile::kWarpTokens / 8; ++j)
      tile.put_fragment(part * Tile::kTokens + token + 8 * j, 16 * i, acc[i][j],
                        /*interleaved=*/sizeof(W) == 1);
  }
  __syncthreads();
  finish_tile(tile, p.out, p.y_extent(), at, at.feature + features, Tile::kTokens, Tile::kParts,
              all_broken_if(broken));
}

template <typename T, typename W, typename Tile>
cudaError_t run(const Matmul& matmul, cudaStream_t stream) {
  const int across = ceil_div(std::min(matmul.width, matmul.n), Tile::kFeatures);
  Matmul strips = matmul;
  strips.n = matmul.walk.lines * across;
  const TiledMatmul p = {matmul,
                         Grid(strips, 1, Tile::kTokens),
                         Divisor(across),
                         Divisor(matmul.block_k / 16),
                         rows_aligned(matmul.x, matmul.x_extent(), matmul.dtype),
                         is_aligned(matmul.values, 16)};
  return launch(block_matmul_tiled<T, W, Tile>,
                {stream, p.grid.count(), Tile::kThreads, Stage<T, W, Tile>::kShared}, p);
}

}  // namespace

const std::vector<TileShape>& tiled_tiles() { return Tiles::shapes(); }

cudaError_t matmul_tiled(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    using Tile = decltype(tile);
    if (p.dtype == DType::kI8) return run<int8_t, int8_t, Tile>(p, stream);
    return with_half(p.dtype, [&](auto type) {
      using T = decltype(type);
      return p.values_dtype == p.dtype ? run<T, T, Tile>(p, stream) : run<T, int8_t, Tile>(p, stream);
    });
  });
}

}  // namespace jaxsparse::block
