// The sampled block product (SDDMM) on Hopper, for 16-bit operands and blocks whose sides are multiples of
// 32. The stored blocks are divided into squares. A block of threads sums a segment of consecutive squares
// over all tokens, and loads a slice of a or b once however many of them need it. So every segment has the
// same work, whatever the pattern, and segments that start together find each other's tokens in L2.
#include <algorithm>
#include <cmath>

#include "block/cuda_kernels.h"
#include "common/wgmma.cuh"
#include "gemm/pipeline_state.cuh"

namespace jaxsparse::block {
namespace {

// Each of two warpgroups sums Own squares. A slice is Side features of 32 tokens, as they lie in memory.
template <int Side, int Own>
struct SegmentTile {
  static constexpr int kSide = Side, kOwn = Own, kSquares = 2 * Own;
  static constexpr int kFeatures = Side * kSquares, kTokens = Side, kBlockK = 32;
  static constexpr int kSlice = Side * kBlockK * 2;
  // wgmma's first operand has 64 rows, so a side of 32 runs on into the next slice. Those sums are dropped.
  static constexpr int kCapacity = kHopperShared - kBarrierBytes - kSlice;
  static_assert(kSquares <= 32 && 2 * kSquares * kSlice <= kCapacity);
};

using Tiles = TileList<SegmentTile<32, 1>, SegmentTile<32, 3>, SegmentTile<32, 6>, SegmentTile<32, 12>,
                       SegmentTile<64, 1>, SegmentTile<64, 2>, SegmentTile<64, 3>, SegmentTile<64, 6>>;

struct HopperSampled : Sampled {
  CUtensorMap a_map, b_map;
  Divisor across, squares;  // of a block
  int total;                // squares
};

// Lane i of every warp describes the run's i-th square.
struct Square {
  int64_t offset;  // in values, or -1 past the last square
  int matrix, row, column, rows, columns;
  float blank;  // what lies outside those rows and columns

  template <typename Tile>
  DEVICE static Square of_lane(const HopperSampled& p) {
    const int own = blockIdx.x * Tile::kSquares + min(threadIdx.x % 32, Tile::kSquares - 1),
              i = min(own, p.total - 1);
    const int matrix = i / p.squares / p.walk.blocks;
    const int top = i % p.squares / p.across * Tile::kSide, left = i % p.squares % p.across * Tile::kSide;
    const Sampled::Block block = p.block(matrix, i / p.squares % p.walk.blocks);
    return {own == i ? block.offset + int64_t{top} * p.width + left : -1,
            matrix,
            block.row + top,
            block.column + left,
            block.rows - top,
            block.columns - left,
            block.broken ? NAN : 0};
  }
};

// The distinct slices that a segment needs of one operand.
struct Slices {
  int matrix, feature;  // of this lane's square
  unsigned loaders;     // a bit for the first lane with each
  int own;              // its number among them

  DEVICE Slices(int matrix, int feature) : matrix(matrix), feature(feature) {
    const int first = __ffs(__match_any_sync(~0u, int64_t{matrix} << 32 | feature)) - 1;
    loaders = __ballot_sync(~0u, first == threadIdx.x % 32);
    own = __popc(loaders & ((1u << first) - 1));
  }

  DEVICE int count() const { return __popc(loaders); }

  // Each of the four loading warps calls this, and takes every fourth slice from its `turn` on.
  template <typename Tile>
  DEVICE void load(uint32_t to, const CUtensorMap& map, bool tokens_last, int token, uint32_t barrier,
                   int turn) const {
#pragma unroll 1
    for (int i = turn; i < count(); i += 4) {
      const int lane = __ffs(__ballot_sync(~0u, own == i)) - 1, first = __shfl_sync(~0u, feature, lane);
      const ptx::Corner corner = {tokens_last ? token : first, tokens_last ? first : token,
                                  __shfl_sync(~0u, matrix, lane)};
      if (ptx::elect_one()) ptx::load_box(to + i * Tile::kSlice, map, corner, barrier, ptx::kEvictNormal);
    }
  }
};

// Sixteen tokens of a slice, for wgmma.
template <typename Tile, bool TokensLast>
DEVICE uint64_t describe(uint32_t slice, int step) {
  return TokensLast ? ptx::operand(slice, 2 * Tile::kBlockK) + step * 32 / 16
                    : ptx::operand(slice, 2 * Tile::kSide, Tile::kSlice) + step * 2 * Tile::kSide;
}

// A warpgroup calls this. Lane i of `slots` has the numbers of square i's two slices in a stage.
template <typename T, typename Tile, bool ALast, bool BLast>
DEVICE void consume(float (&acc)[Tile::kOwn][Tile::kSide / 2], PipelineState& pipe_state, int stage_bytes,
                    int steps, int first, unsigned slots) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, pipe_state.advance()) {
    const uint32_t stage = ptx::shared_address(ptx::shared_memory()) + pipe_state.index() * stage_bytes;
    pipe_state.wait_until_full();
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Tile::kOwn; ++i) {
      const unsigned both = __shfl_sync(~0u, slots, first + i);
#pragma unroll
      for (int half = 0; half < Tile::kBlockK / 16; ++half) {
        ptx::wgmma<!ALast, !BLast>(T{}, acc[i],
                                   describe<Tile, ALast>(stage + both % 256 * Tile::kSlice, half),
                                   describe<Tile, BLast>(stage + both / 256 * Tile::kSlice, half));
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    if (threadIdx.x % 32 == 0) ptx::barrier_arrive(pipe_state.empty(pipe_state.index()));
  }
}

// A warp calls this. It stores its 16 rows of the square that `lane` describes. Overhang is zero even where
// the other operand holds NaN.
template <typename T, int Count>
DEVICE void store_square(const Sampled& p, const Square& square, int lane, const float (&acc)[Count]) {
  const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const int64_t offset = __shfl_sync(~0u, square.offset, lane);
  const int rows = __shfl_sync(~0u, square.rows, lane) - row,
            columns = __shfl_sync(~0u, square.columns, lane) - column;
  const float blank = __shfl_sync(~0u, square.blank, lane);
  if (offset < 0 || row >= 2 * Count) return;
  // Four lanes write a whole sector, which takes sixteen 16-bit columns.
#pragma unroll
  for (int i = 0; i < Count / 4; ++i) {
    const int down = i % 2 * 8, right = i / 2 * 16;
    float four[4];  // two columns, and the two that lie 8 on
#pragma unroll
    for (int j = 0; j < 4; ++j)
      four[j] = down < rows && right + j / 2 * 8 + j % 2 < columns
                    ? acc[i / 2 * 8 + j / 2 * 4 + i % 2 * 2 + j % 2]
                    : blank;
    const int64_t at = offset + int64_t{row + down} * p.width + right;
    if (p.values_dtype == DType::kF32) {
      auto* to = reinterpret_cast<Vector<float, 2>*>(static_cast<float*>(p.values) + at + column);
      to[0] = {{four[0], four[1]}}, to[4] = {{four[2], four[3]}};
    } else {
      const bool odd = threadIdx.x % 2;
      const uint32_t near = round_pair<T>(four[0], four[1]), far = round_pair<T>(four[2], four[3]);
      const uint32_t other = __shfl_xor_sync(~0u, odd ? near : far, 1);
      *reinterpret_cast<Vector<uint32_t, 2>*>(static_cast<T*>(p.values) + at + column +
                                              6 * odd) = {{odd ? other : near, odd ? far : other}};
    }
  }
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(384, 1) block_sampled_segments(const __grid_constant__ HopperSampled p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), steps = ceil_div(p.m, Tile::kBlockK);
  const uint32_t base = ptx::shared_address(ptx::shared_memory());
  const Square square = Square::of_lane<Tile>(p);
  const Slices a(square.matrix, square.row), b(square.matrix, square.column);
  const int stage_bytes = (a.count() + b.count()) * Tile::kSlice;
  PipelineState pipe_state(base + kHopperShared - kBarrierBytes,
                           min(kMaxStages, Tile::kCapacity / stage_bytes));
  if (warp == 8 && ptx::elect_one()) pipe_state.initialize(8);
  __syncthreads();

  if (warp >= 8) {
    ptx::shrink_registers<40>();
    for (int step = 0; step < steps; ++step, pipe_state.advance()) {
      const uint32_t stage = base + pipe_state.index() * stage_bytes,
                     barrier = pipe_state.full(pipe_state.index());
      if (warp == 8) pipe_state.wait_until_empty();
      ptx::named_sync(1, 128);  // so that no warp falls a whole phase behind the barrier
      if (warp == 8 && ptx::elect_one()) ptx::barrier_expect(barrier, stage_bytes);
      a.load<Tile>(stage, p.a_map, p.a_tokens_last, step * Tile::kBlockK, barrier, warp - 8);
      b.load<Tile>(stage + a.count() * Tile::kSlice, p.b_map, p.b_tokens_last, step * Tile::kBlockK, barrier,
                   11 - warp);
    }
  } else {
    ptx::grow_registers<232>();
    const int first = warp / 4 * Tile::kOwn;
    float acc[Tile::kOwn][Tile::kSide / 2] = {};
    const auto multiply = [&](auto a_last, auto b_last) {
#pragma unroll
      for (auto& own : acc) ptx::pin(own);
      consume<T, Tile, a_last, b_last>(acc, pipe_state, stage_bytes, steps, first,
                                       a.own + 256 * (a.count() + b.own));
#pragma unroll
      for (auto& own : acc) ptx::pin(own);
    };
    with_flag(p.a_tokens_last, [&](auto a_last) {
      with_flag(p.b_tokens_last, [&](auto b_last) { multiply(a_last, b_last); });
    });
#pragma unroll
    for (int i = 0; i < Tile::kOwn; ++i) store_square<T>(p, square, first + i, acc[i]);
  }
}

template <typename T, typename Tile>
cudaError_t run(const Sampled& sampled, cudaStream_t stream) {
  HopperSampled p;
  static_cast<Sampled&>(p) = sampled;
  const int across = p.width / Tile::kSide, squares = across * (p.height / Tile::kSide);
  const int64_t total = int64_t{p.matrices} * p.walk.blocks * squares;
  if (total > kMaxDimension) return cudaErrorInvalidConfiguration;
  p.across = Divisor(across), p.squares = Divisor(squares), p.total = total;
  const auto describe = [&](CUtensorMap* map, const void* data, int features, bool tokens_last) {
    return tokens_last ? make_map(map, {data, 2, p.matrices, features, p.m, features, p.m}, Tile::kSide,
                                  2 * Tile::kBlockK)
                       : make_map(map, {data, 2, p.matrices, p.m, features, p.m, features}, Tile::kBlockK,
                                  2 * Tile::kSide);
  };
  JAXSPARSE_TRY(describe(&p.a_map, p.a, p.k, p.a_tokens_last));
  JAXSPARSE_TRY(describe(&p.b_map, p.b, p.n, p.b_tokens_last));
  return launch(block_sampled_segments<T, Tile>,
                {stream, ceil_div(total, Tile::kSquares), 384, kHopperShared, kHopperShared}, p);
}

}  // namespace

const std::vector<TileShape>& segment_tiles() { return Tiles::shapes(); }

cudaError_t sampled_segments(const Sampled& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_half(p.dtype, [&](auto type) { return run<decltype(type), decltype(tile)>(p, stream); });
  });
}

}  // namespace jaxsparse::block
