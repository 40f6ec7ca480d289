#include "common/ptx_sm80.cuh"
#include "gemm/ragged.h"

namespace jaxsparse {
namespace {

constexpr int kThreads = 256;

struct Job : Listing {
  RowTile* listed;
  int64_t count;
};

// Where each group's rows and tiles start, and after them where they end. Every block works this out.
class Starts {
 public:
  static int bytes(int groups) { return 4 * (2 * groups + 3); }

  DEVICE Starts(const Listing& p, int tokens)
      : rows(reinterpret_cast<int*>(ptx::shared_memory())), tiles(rows + p.groups + 1), groups_(p.groups) {
    for (int i = threadIdx.x; i < p.groups; i += kThreads) rows[i + 1] = p.ragged.sizes[i];
    if (threadIdx.x == 0) rows[0] = p.ragged.start ? *p.ragged.start : 0, tiles[0] = 0;
    __syncthreads();
    if (threadIdx.x < 32) add_up(p.m, tokens);
    __syncthreads();
  }

  DEVICE bool valid() const { return tiles[groups_ + 1]; }

  // Returns the group of a tile along the tokens.
  DEVICE int group_of(int tile) const {
    int low = 0, high = groups_;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (tiles[middle] <= tile ? low : high) = middle;
    }
    return low;
  }

  int *const rows, *const tiles;

 private:
  DEVICE void add_up(int m, int tokens) const {
    const int lane = threadIdx.x;
    long long row = rows[0];
    int tile = 0;
    bool sound = row >= 0;
    for (int first = 0; first < groups_; first += 32) {
      const int group = first + lane, size = group < groups_ ? rows[group + 1] : 0;
      long long own_rows = size;
      uint32_t own_tiles = size > 0 ? (size - 1) / tokens + 1 : 0;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const long long below = __shfl_up_sync(~0u, own_rows, distance);
        own_rows += lane >= distance ? below : 0;
        own_tiles = ptx::add_from_lane_below(own_tiles, distance);
      }
      own_rows += row, own_tiles += tile, sound &= size >= 0;
      if (group < groups_) rows[group + 1] = own_rows, tiles[group + 1] = own_tiles;
      row = __shfl_sync(~0u, own_rows, 31), tile = __shfl_sync(~0u, own_tiles, 31);
    }
    sound = __ballot_sync(~0u, !sound) == 0 && row <= m;
    if (lane == 0) tiles[groups_ + 1] = sound;
  }

  const int groups_;
};

// The whole grid sets each byte of these rows. A float whose bits are all set is NaN.
DEVICE void fill(const Listing& p, int begin, int end, uint32_t bytes) {
  const auto each = [&](auto piece) {
    auto* const y = static_cast<decltype(piece)*>(p.y);
    const int64_t across = p.row_bytes / sizeof piece;
    for (int64_t i = begin * across + blockIdx.x * kThreads + threadIdx.x; i < end * across;
         i += gridDim.x * kThreads)
      y[i] = piece;
  };
  if (p.row_bytes % 16 == 0 && is_aligned(p.y, 16))
    return each(Vector<uint32_t, 4>{{bytes, bytes, bytes, bytes}});
  each(uint16_t(bytes));
}

__global__ void __launch_bounds__(kThreads) ragged_list_tiles(const Job p) {
  const Starts starts(p, p.tokens);
  const int down = starts.valid() ? starts.tiles[p.groups] : 0;
  // Here a tile counts as a few tokens, so that bands are as high as in a plain product and no count
  // overflows.
  const int unit = least(p.tokens, int(kMaxDimension / max(down, 1)));
  const struct {
    int matrices, m, n;
  } padded = {1, max(down, 1) * unit, p.n};
  const Grid grid(padded, p.features, unit);
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < p.count; i += gridDim.x * kThreads) {
    RowTile tile = {};
    if (down > 0 && i < grid.count()) {
      const TileCoord at = grid.tile_coord(i);
      const int group = starts.group_of(at.token / unit);
      const int begin = starts.rows[group] + (at.token / unit - starts.tiles[group]) * p.tokens;
      const int token = p.whole_boxes ? max(0, min(begin, p.m - p.tokens)) : begin;
      tile = {{group, token, at.feature}, 0, begin, min(begin + p.tokens, starts.rows[group + 1])};
    }
    p.listed[i] = tile;
  }
  if (!starts.valid()) return fill(p, 0, p.m, ~0u);
  fill(p, 0, starts.rows[0], 0), fill(p, starts.rows[p.groups], p.m, 0);
}

__global__ void __launch_bounds__(kThreads) ragged_list_groups(const Job p) {
  const Starts starts(p, p.m);
  for (int i = threadIdx.x; i < p.groups; i += kThreads) {
    const int begin = starts.valid() ? starts.rows[i] : 1, end = starts.valid() ? starts.rows[i + 1] : 0;
    p.listed[i] = {{i, begin, 0}, 0, begin, end};
  }
}

cudaError_t run(void (*kernel)(Job), const Listing& p, int64_t count, int64_t blocks, cudaStream_t stream) {
  if (p.groups > kMostGroups || count > kMaxDimension ||
      int64_t(count * sizeof(RowTile)) > p.ragged.scratch_size)
    return cudaErrorInvalidValue;
  return launch(kernel, {stream, blocks, kThreads, Starts::bytes(p.groups)},
                Job{p, static_cast<RowTile*>(p.ragged.scratch), count});
}

}  // namespace

cudaError_t list_tiles(const Listing& p, Grid* grid, cudaStream_t stream) {
  constexpr int64_t kMostBlocks = 512, kBytesEach = 1 << 17;
  const int64_t count = most_row_tiles(p.m, p.groups, p.tokens) * ceil_div(p.n, p.features);
  const int64_t blocks = std::max(ceil_div(count, kThreads), ceil_div(p.m * p.row_bytes, kBytesEach));
  grid->follow(static_cast<const RowTile*>(p.ragged.scratch), count);
  return run(ragged_list_tiles, p, count, least(blocks, kMostBlocks), stream);
}

cudaError_t list_groups(const Listing& p, const RowTile** listed, cudaStream_t stream) {
  *listed = static_cast<const RowTile*>(p.ragged.scratch);
  return run(ragged_list_groups, p, p.groups, 1, stream);
}

}  // namespace jaxsparse
