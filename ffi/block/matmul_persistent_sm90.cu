// The block product on Hopper for many tokens, where bringing x from L2 is the cost.
// A tile is 256 tokens by a group of 128 features: one to four strips, each of one block column. The
// producer's warp merges their lists, so a slice of x that several strips need arrives once. One block per
// multiprocessor takes tiles as it comes free, the longest first, which evens out columns of very different
// lengths.
#include <algorithm>
#include <climits>

#include "block/cuda_kernels.h"
#include "common/ring.cuh"
#include "common/scaled_epilogue.cuh"
#include "common/wgmma.cuh"

namespace jaxsparse::block {
namespace {

template <int Features, int Depth>
struct Strip {
  static constexpr int kFeatures = Features, kTokens = 256, kDepth = Depth;
};

using Tiles = TileList<Strip<32, 32>, Strip<64, 64>, Strip<128, 64>>;

// What the producer tells the warpgroups about a stage.
struct Notice {
  static constexpr int kLast = 1 << 8, kStop = 1 << 9;

  Place at;
  int flags;  // a bit for each strip that has values in it; kLast ends a tile, and kStop the kernel
};

// A stage is x in four slabs of 64 tokens, two for each warpgroup, then room for each strip's values.
// After the ring, each warp has a buffer that turns its sums into runs of y.
template <typename T, typename Tile>
struct Layout {
  static constexpr int kStrips = kGroupFeatures / Tile::kFeatures, kRow = Tile::kDepth * sizeof(T);
  static constexpr int kSlab = 64 * kRow, kValues = 4 * kSlab, kStrip = Tile::kFeatures * kRow;
  static constexpr int kPanel =
      std::min(Tile::kFeatures, 64);  // features in a row of values that runs across the depth
  static constexpr int kStage = kValues + kStrips * kStrip, kPitch = 40, kBuffer = 16 * kPitch * 4;
  static constexpr int kRest = 8 * kBuffer + kMaxStages * sizeof(Notice) + kBarrierBytes;
  static constexpr int kStages = std::min(kMaxStages, (kHopperShared - kRest) / kStage);
  static constexpr int kBuffers = kStages * kStage, kNotices = kBuffers + 8 * kBuffer;
  static constexpr int kBarriers = kNotices + kMaxStages * sizeof(Notice), kShared = kBuffers + kRest;

  using Sums = Sum<T>[2][kStrips][Tile::kFeatures / 2];

  DEVICE static Notice& notice(const Ring& ring) {
    return reinterpret_cast<Notice*>(ptx::shared_memory() + kNotices)[ring.index()];
  }
  DEVICE static uint32_t stage(const Ring& ring) {
    return ptx::shared_address(ptx::shared_memory()) + ring.index() * kStage;
  }
};

struct Schedule : Matmul {
  int groups;
  int* taken;  // the tiles handed out beyond each block's first, followed by each matrix's groups from long
               // to short
};

struct PersistentMatmul : Schedule {
  CUtensorMap x_map, values_map, edge_map;  // the last reads the overhang of the last block row as zeros
  Grid grid;
  int tiles;
  Divisor block_width;
};

// A counting sort of one matrix's groups. Groups of about one length may come in any order, which no result
// sees.
__global__ void __launch_bounds__(256) block_sort_groups(const Schedule p) {
  int* const starts = reinterpret_cast<int*>(ptx::shared_memory());
  const int matrix = blockIdx.x;
  const float per_block = 32.0f * p.walk.lines / p.walk.blocks;  // the mean falls into bucket 32 from the end
  const auto bucket = [&](int group) {
    const int first = group * kGroupFeatures / p.width,
              last = (min(p.n, (group + 1) * kGroupFeatures) - 1) / p.width + 1;
    const int blocks = max(0, p.walk.start(matrix, last) - p.walk.start(matrix, first));
    return 255 - int(fminf(255, per_block * blocks / (last - first)));
  };
  if (matrix == 0 && threadIdx.x == 0) *p.taken = 0;
  starts[threadIdx.x] = 0;
  __syncthreads();
  for (int group = threadIdx.x; group < p.groups; group += 256) atomicAdd(starts + bucket(group), 1);
  __syncthreads();
  int before = 0;
  for (int i = 0; i < threadIdx.x; ++i) before += starts[i];
  __syncthreads();
  starts[threadIdx.x] = before;
  __syncthreads();
  for (int group = threadIdx.x; group < p.groups; group += 256)
    p.taken[1 + int64_t{matrix} * p.groups + atomicAdd(starts + bucket(group), 1)] = group;
}

// For one thread: fills the current stage with depths from d on of block row `row`.
template <typename T, typename Tile>
DEVICE void load_stage(const PersistentMatmul& p, const Ring& ring, Notice notice, int row, int d,
                       const int (&blocks)[Layout<T, Tile>::kStrips],
                       const int (&offsets)[Layout<T, Tile>::kStrips]) {
  using L = Layout<T, Tile>;
  const uint32_t to = L::stage(ring), barrier = ring.full(ring.index());
  const int strips = __popc(notice.flags % Notice::kLast), input = row * p.depth + d;
  L::notice(ring) = notice;
  if (strips == 0) return ptx::barrier_arrive(barrier);
  ptx::barrier_expect(barrier, L::kValues + strips * L::kStrip);
  const Place at = notice.at;
  if (p.x_tokens_last) {
#pragma unroll
    for (int slab = 0; slab < 4; ++slab)
      ptx::load_box(to + slab * L::kSlab, p.x_map, {at.token + 64 * slab, input, at.matrix}, barrier,
                    ptx::kEvictNormal);
  } else {
    ptx::load_box(to, p.x_map, {input, at.token, at.matrix}, barrier, ptx::kEvictNormal);
  }
  const CUtensorMap& map = row == p.walk.crossing_lines - 1 ? p.edge_map : p.values_map;
#pragma unroll
  for (int s = 0; s < L::kStrips; ++s) {
    if (!(notice.flags >> s & 1)) continue;
    const uint32_t values = to + L::kValues + s * L::kStrip;
    if (p.depth_last) {
      ptx::load_box(values, map, {d, offsets[s], blocks[s]}, barrier, ptx::kEvictNormal);
    } else {
#pragma unroll
      for (int f = 0; f < Tile::kFeatures; f += L::kPanel)
        ptx::load_box(values + f * L::kRow, map, {offsets[s] + f, d, blocks[s]}, barrier, ptx::kEvictNormal);
    }
  }
}

// For the producer's warp. Lane s follows the list of strip s.
template <typename T, typename Tile>
DEVICE void produce(const PersistentMatmul& p, Ring& ring, Place at) {
  constexpr int kStrips = Layout<T, Tile>::kStrips, kNone = INT_MAX;
  const int lane = threadIdx.x % 32, feature = at.feature + lane * Tile::kFeatures;
  int i = 0, end = 0, offsets[kStrips], blocks[kStrips];
  if (lane < kStrips && feature < p.n)
    i = p.walk.start(at.matrix, feature / p.block_width),
    end = p.walk.start(at.matrix, feature / p.block_width + 1);
#pragma unroll
  for (int s = 0; s < kStrips; ++s) offsets[s] = (at.feature + s * Tile::kFeatures) % p.block_width;

  int mine, stored = 0;
  const auto lowest_row = [&] {
    mine = kNone;
    if (i < end) mine = p.walk.crossing(at.matrix, i), stored = p.walk.stored(at.matrix, i);
    return __reduce_min_sync(~0u, mine);
  };
  int row = lowest_row();
  do {  // a tile with no blocks still gets its notice
    const bool used = mine == row && row != kNone;
    const int strips = __ballot_sync(~0u, used), depth = row == kNone ? 1 : p.live_depth(row);
#pragma unroll
    for (int s = 0; s < kStrips; ++s) blocks[s] = at.matrix * p.walk.blocks + __shfl_sync(~0u, stored, s);
    i += used;
    const int next = lowest_row();
    for (int d = 0; d < depth; d += Tile::kDepth, ring.advance()) {
      const bool last = next == kNone && d + Tile::kDepth >= depth;
      ring.wait_until_empty();
      __syncwarp();  // so that no lane falls a whole phase behind the barrier
      if (ptx::elect_one())
        load_stage<T, Tile>(p, ring, {at, strips | last * Notice::kLast}, strips ? row : 0, d, blocks,
                            offsets);
    }
    row = next;
  } while (row != kNone);
}

// For a warpgroup: multiplies the stages of one tile, and returns its last notice.
template <typename T, typename Tile, bool TokensLast, bool DepthLast>
DEVICE Notice consume(Ring& ring, typename Layout<T, Tile>::Sums& sums, int group) {
  using L = Layout<T, Tile>;
  while (true) {
    ring.wait_until_full();
    const Notice notice = L::notice(ring);
    const int strips = __shfl_sync(~0u, notice.flags, 0);
    const uint32_t x = L::stage(ring) + 2 * group * L::kSlab, values = L::stage(ring) + L::kValues;
#pragma unroll
    for (int s = 0; s < L::kStrips; ++s) {
      if (!(strips >> s & 1)) continue;
      ptx::wgmma_fence();
#pragma unroll
      for (int j = 0; j < 2 * L::kRow / 32; ++j) {
        const int slab = j % 2, step = j / 2;  // of 32 bytes along a row, or of 16 rows
        const uint32_t a = x + slab * L::kSlab, b = values + s * L::kStrip;
        ptx::wgmma<TokensLast, !DepthLast>(
            T{}, sums[slab][s],
            TokensLast ? ptx::operand(a + step * 16 * 128) : ptx::operand(a + step * 32, L::kRow),
            DepthLast ? ptx::operand(b + step * 32, L::kRow)
                      : ptx::operand(b + step * 32 * L::kPanel, 2 * L::kPanel, L::kPanel * L::kRow));
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
    }
    if (threadIdx.x % 32 == 0) ptx::barrier_arrive(ring.empty(ring.index()));
    ring.advance();
    if (strips >= Notice::kLast) return notice;
  }
}

// For a warp: finishes its 16 tokens of both slabs, 32 features at a time.
template <typename T, typename Tile>
DEVICE void finish_sums(const PersistentMatmul& p, Place at, const typename Layout<T, Tile>::Sums& sums) {
  using L = Layout<T, Tile>;
  using S = Sum<T>;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, q = lane / 4, t = lane % 4;
  S* const buffer = reinterpret_cast<S*>(ptx::shared_memory() + L::kBuffers + warp * L::kBuffer);
#pragma unroll 1
  for (int chunk = 0; chunk < 8; ++chunk) {
    // The loop stays rolled, so that the epilogue's code is there once. Registers still need constant
    // indices.
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      if (c != chunk) continue;
      const S* from = &sums[c / 4][c % 4 * 32 / Tile::kFeatures][c % 4 * 32 % Tile::kFeatures / 2];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        *reinterpret_cast<Vector<S, 2>*>(buffer + (q + i % 2 * 8) * L::kPitch + i / 2 * 8 +
                                         2 * t) = {{from[2 * i], from[2 * i + 1]}};
    }
    __syncwarp();
    const int token = at.token + warp / 4 * 128 + chunk / 4 * 64 + warp % 4 * 16,
              feature = at.feature + chunk % 4 * 32;
    S runs[16];
    if (p.y_tokens_last) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        runs[i] = buffer[(lane % 2 * 8 + i % 8) * L::kPitch + lane / 2 + i / 8 * 16];
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto quad =
            *reinterpret_cast<const Vector<S, 4>*>(buffer + (q + i / 2 * 8) * L::kPitch + 8 * t + i % 2 * 4);
#pragma unroll
        for (int j = 0; j < 4; ++j) runs[4 * i + j] = quad.at[j];
      }
    }
    __syncwarp();
    const int along = p.y_tokens_last ? token + lane % 2 * 8 : feature + 8 * t;
    const int across = p.y_tokens_last ? feature + lane / 2 : token + q, apart = p.y_tokens_last ? 16 : 8;
    finish_runs<2, 8>(
        p.out, p.y_extent(), at.matrix, along, p.y_tokens_last ? p.m : p.n,
        [&](int r) { return across + r * apart; }, runs);
  }
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(384, 1)
    block_matmul_persistent(const __grid_constant__ PersistentMatmul p) {
  using L = Layout<T, Tile>;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
  Ring ring(ptx::shared_address(ptx::shared_memory()) + L::kBarriers, L::kStages);
  if (warp == 8 && ptx::elect_one()) {
    ptx::prefetch_map(p.x_map), ptx::prefetch_map(p.values_map), ptx::prefetch_map(p.edge_map);
    ring.initialize(8);
  }
  __syncthreads();

  if (group == 2) {
    ptx::shrink_registers<72>();
    if (warp != 8) return;
    for (int tile = blockIdx.x; tile < p.tiles;) {
      Place at = p.grid.place(tile);
      at.feature = p.taken[1 + int64_t{at.matrix} * p.groups + at.feature / kGroupFeatures] * kGroupFeatures;
      produce<T, Tile>(p, ring, at);
      if (threadIdx.x % 32 == 0) tile = gridDim.x + atomicAdd(p.taken, 1);
      tile = __shfl_sync(~0u, tile, 0);
    }
    ring.wait_until_empty();
    __syncwarp();
    if (ptx::elect_one()) load_stage<T, Tile>(p, ring, {{}, Notice::kStop}, 0, 0, {}, {});
  } else {
    ptx::grow_registers<216>();
    while (true) {
      typename L::Sums sums = {};
      const auto pin = [&] {
#pragma unroll
        for (int i = 0; i < 2 * L::kStrips; ++i) ptx::pin(sums[i % 2][i / 2]);
      };
      pin();
      Notice notice;
      if constexpr (sizeof(T) == 1) {
        notice = consume<T, Tile, false, true>(ring, sums, group);
      } else if (p.x_tokens_last) {
        notice = p.depth_last ? consume<T, Tile, true, true>(ring, sums, group)
                              : consume<T, Tile, true, false>(ring, sums, group);
      } else {
        notice = p.depth_last ? consume<T, Tile, false, true>(ring, sums, group)
                              : consume<T, Tile, false, false>(ring, sums, group);
      }
      pin();
      if (notice.flags == Notice::kStop) return;
      finish_sums<T, Tile>(p, notice.at, sums);
    }
  }
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, const Device& device, void* scratch, cudaStream_t stream) {
  using L = Layout<T, Tile>;
  PersistentMatmul p;
  static_cast<Schedule&>(p) = {matmul, ceil_div(matmul.n, kGroupFeatures), static_cast<int*>(scratch)};
  p.grid = Grid(p, kGroupFeatures, Tile::kTokens), p.block_width = Divisor(p.width);
  if (p.grid.count() > kMaxDimension) return cudaErrorInvalidConfiguration;
  p.tiles = p.grid.count();

  constexpr int kSize = sizeof(T);
  JAXSPARSE_TRY(
      p.x_tokens_last
          ? make_map(&p.x_map, {p.x, kSize, p.matrices, p.k, p.m, p.k, p.m}, Tile::kDepth)
          : make_map(&p.x_map, {p.x, kSize, p.matrices, p.m, p.k, p.m, p.k}, Tile::kTokens, L::kRow));
  const auto describe_values = [&](CUtensorMap* map, int depth) {
    const int blocks = p.matrices * p.walk.blocks;
    return p.depth_last ? make_map(map, {p.values, kSize, blocks, p.width, p.depth, p.width, depth},
                                   Tile::kFeatures, L::kRow)
                        : make_map(map, {p.values, kSize, blocks, p.depth, p.width, depth, p.width},
                                   Tile::kDepth, kSize * L::kPanel);
  };
  JAXSPARSE_TRY(describe_values(&p.values_map, p.depth));
  JAXSPARSE_TRY(describe_values(&p.edge_map, p.live_depth(p.walk.crossing_lines - 1)));

  JAXSPARSE_TRY(launch<Schedule>(block_sort_groups, {stream, p.matrices, 256, 256 * 4}, p));
  return launch(block_matmul_persistent<T, Tile>,
                {stream, std::min(p.tiles, device.clusters[1]), 384, L::kShared, kHopperShared}, p);
}

}  // namespace

const std::vector<TileShape>& persistent_tiles() { return Tiles::shapes(); }

cudaError_t matmul_persistent(const Matmul& p, const Plan& plan, const Device& device, void* scratch,
                              cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_narrow(
        p.dtype, [&](auto type) { return run<decltype(type), decltype(tile)>(p, device, scratch, stream); });
  });
}

}  // namespace jaxsparse::block
