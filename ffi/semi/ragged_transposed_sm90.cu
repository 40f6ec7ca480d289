// The transposed product of a ragged stack on Hopper, y = x @ w.T, which sums over the axis that is not 2:4.
// Sparse tensor cores cannot do that, so each warp expands a word of rows into the registers that a dense
// wgmma reads. One block per multiprocessor takes tile after tile. A broken pattern is the caller's to
// notice.
#include "gemm/pipeline_state.cuh"
#include "gemm/token_map.h"
#include "gemm/wgmma_epilogue.cuh"
#include "semi/cuda_kernels.h"

namespace jaxsparse::semi {
namespace {

// Two warpgroups have two M tiles each. A stage has 64 columns: values[128][64], x[Tokens][64] and
// meta[16][64].
template <int Tokens>
struct TransposedTile {
  static constexpr int kFeatures = 256, kTokens = Tokens, kBlockK = 64;
  static constexpr int kX = 128 * 128, kMeta = kX + Tokens * 128, kStage = kMeta + 16 * 128;
  static constexpr int kBarriers = kHopperShared - kBarrierBytes;
  static constexpr int kStages =
      std::min<int>(kMaxStages, (kBarriers - 2 * sizeof(WgmmaScratch<2>)) / kStage);
  static constexpr int kScratch = kStages * kStage,
                       kBuffers = m_tile_buffers(kBarriers - kScratch, Tokens / 16);
};

using Tiles = TileList<TransposedTile<32>, TransposedTile<96>, TransposedTile<128>, TransposedTile<160>>;

struct Transposed : Matmul {
  CUtensorMap values_map, meta_map;
  TokenMap x_map;
  WgmmaOutput result;
  Grid grid;
};

// Returns all ones in each half that the two words have alike. Halves below 16 are floats that differ if they
// do.
DEVICE uint32_t equal_halves(uint32_t a, uint32_t b) {
  return __heq2_mask(bit_cast<__half2>(a), bit_cast<__half2>(b));
}

// Fills four fragments with one word of rows, whose rows q and q + 8 are its rows 2q and 2q + 1. So a lane
// needs just one group: its two values, and its code.
template <typename Tile>
DEVICE void expand_word(uint32_t (&fragments)[4][4], uint32_t stage, int word, int lane) {
  const int shift = lane / 8 * 4;
  const uint32_t even = lane / 4 % 2 * 0x00020002, odd = even + 0x00010001;  // the lane's two positions
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int column = 64 * half + lane / 8 * 16, row = 8 * word + lane % 8 / 2 * 2;
    uint32_t firsts[4], seconds[4], words[4];
    ptx::load_matrices(firsts, stage + ptx::swizzle(row * 128 + column));
    ptx::load_matrices(seconds, stage + ptx::swizzle((row + 1) * 128 + column));
    ptx::load_matrices(words, stage + Tile::kMeta + ptx::swizzle(word * 128 + column));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = words[i] >> shift, first = codes & 0x00030003, second = codes & 0x000C000C;
      const auto entries = [&](uint32_t at) {
        return (firsts[i] & equal_halves(first, at)) | (seconds[i] & equal_halves(second, 4 * at));
      };
      uint32_t* const to = fragments[2 * half + i / 2] + i % 2 * 2;
      to[0] = entries(even), to[1] = entries(odd);
    }
  }
}

template <typename Tile>
DEVICE void produce(const Transposed& p, RowTile at, PipelineState& state, uint32_t base) {
  const int bytes = Tile::kStage - (Tile::kTokens - p.x_map.rows(at.token, Tile::kTokens)) * 128;
#pragma unroll 1
  for (int column = 0; column < p.n; column += Tile::kBlockK, state.advance()) {
    const uint32_t to = base + state.index() * Tile::kStage, full = state.full(state.index());
    state.wait_until_empty();
    ptx::barrier_expect(full, bytes);
    ptx::load_box(to, p.values_map, {column, at.feature / 2, at.matrix}, full, ptx::kEvictNormal);
    ptx::load_box(to + Tile::kMeta, p.meta_map, {column, at.feature / 16, at.matrix / p.sharers}, full,
                  ptx::kEvictNormal);
    ptx::load_box(to + Tile::kX, p.x_map.at(at.token), {column, at.token, 0}, full, ptx::kEvictNormal);
  }
}

template <typename T, typename Tile>
DEVICE void consume(float (&acc)[2][Tile::kTokens / 2], int steps, int warp, PipelineState& state,
                    uint32_t base) {
  const int lane = ptx::thread_here() % 32;
  const auto release = [&](int index) {
    if (lane == 0) ptx::barrier_arrive(state.empty(index));
  };
#pragma unroll
  for (int i = 0; i < Tile::kTokens; ++i) acc[i % 2][i / 2] = 0;
  ptx::pin(acc[0]), ptx::pin(acc[1]);
  int previous = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, state.advance()) {
    const uint32_t stage = base + state.index() * Tile::kStage;
    uint32_t fragments[2][4][4];  // a wgmma reads them for as long as it runs
    state.wait_until_full();
#pragma unroll
    for (int m_tile = 0; m_tile < 2; ++m_tile) {
      expand_word<Tile>(fragments[m_tile], stage, warp / 4 * 8 + 4 * m_tile + warp % 4, lane);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::wgmma</*AcrossB=*/false>(T{}, acc[m_tile], fragments[m_tile][i],
                                      ptx::operand(stage + Tile::kX) + 2 * i);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (m_tile == 0 && step > 0) release(previous);
    }
    previous = state.index();
  }
  ptx::wgmma_wait<0>();
  release(previous);
  ptx::pin(acc[0]), ptx::pin(acc[1]);
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(384, 1) semi_ragged_transposed(const __grid_constant__ Transposed p) {
  using Epilogue = WgmmaEpilogue<T, 2, Tile::kTokens, Tile::kBuffers>;
  const uint32_t base = ptx::shared_address(ptx::shared_memory());
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
  const auto has_tile = [&](int64_t index) {
    return index < p.grid.count() && !p.grid.row_tile(index).empty();
  };
  PipelineState state(base + Tile::kBarriers, Tile::kStages);
  if (threadIdx.x == 0) state.initialize(8);
  __syncthreads();
  if (group == 2) {
    ptx::shrink_registers<24>();
    if (warp % 4 == 0 && ptx::elect_one()) {
      for (int index = blockIdx.x; has_tile(index); index += gridDim.x)
        produce<Tile>(p, p.grid.row_tile(index), state, base);
    }
  } else {
    ptx::grow_registers<240>();
    auto& scratch =
        reinterpret_cast<WgmmaScratch<Tile::kBuffers>*>(ptx::shared_memory() + Tile::kScratch)[group];
    for (int index = blockIdx.x; __shfl_sync(~0u, int(has_tile(index)), 0); index += gridDim.x) {
      float acc[2][Tile::kTokens / 2];
      consume<T, Tile>(acc, ceil_div(p.n, Tile::kBlockK), warp, state, base);
      RowTile at = p.grid.row_tile(index);
      at.feature += 128 * group;
      Epilogue(p.result, at, scratch, 1 + group).finish(acc, /*interleaved=*/true, /*broken=*/false);
      __syncwarp();
    }
    Epilogue::drain();
  }
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, const Device& device, cudaStream_t stream) {
  Transposed p;
  static_cast<Matmul&>(p) = matmul;
  const int words = p.words(), patterns = p.matrices / p.sharers;
  JAXSPARSE_TRY(make_map(&p.values_map, {p.values, 2, p.matrices, 8 * words, p.n, p.live_rows(), p.n}, 128));
  JAXSPARSE_TRY(make_map(&p.meta_map, {p.meta, 2, patterns, words, p.n, words, p.n}, 16));
  JAXSPARSE_TRY(p.x_map.describe({p.x, 2, 1, p.m, p.n, p.m, p.n}, Tile::kTokens));
  JAXSPARSE_TRY(p.result.describe(p.out, 1, {p.m, p.k}));
  JAXSPARSE_TRY(
      make_grid(&p.grid, matmul, p.k, Tile::kFeatures, Tile::kTokens, /*whole_boxes=*/true, stream));
  const int64_t blocks = least<int64_t>(p.grid.count(), device.clusters[1]);
  return launch(semi_ragged_transposed<T, Tile>, {stream, blocks, 384, kHopperShared, kHopperShared}, p);
}

}  // namespace

const std::vector<TileShape>& transposed_tiles() { return Tiles::shapes(); }

cudaError_t ragged_transposed(const Matmul& p, int tokens, const Device& device, cudaStream_t stream) {
  return Tiles::with({256, tokens, 64}, [&](auto tile) {
    return with_half(p.dtype,
                     [&](auto type) { return run<decltype(type), decltype(tile)>(p, device, stream); });
  });
}

}  // namespace jaxsparse::semi
