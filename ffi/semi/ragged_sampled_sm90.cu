// The sampled product of a ragged stack on Hopper: for each matrix, x.T @ b over its own rows, at its
// pattern. A block sums a dense tile on the tensor cores, and its warps then pick the stored entries out of
// their registers. One block per multiprocessor takes tile after tile. A broken pattern is the caller's to
// notice.
#include "common/wgmma.cuh"
#include "gemm/pipeline_state.cuh"
#include "semi/cuda_kernels.h"

namespace jaxsparse::semi {
namespace {

// Each of two warpgroups has 64 rows of the matrix, and so each warp a word. A stage has panels of 64 tokens
// by 64 features: two of x, and then four of b.
constexpr int kRows = 128, kColumns = 256, kTokens = 64, kStages = 4;
constexpr int kPanel = kTokens * 128, kPanels = (kRows + kColumns) / 64, kStage = kPanels * kPanel;
// Then each warp has four boxes of its 8 stored rows, which first hold its words of meta.
constexpr int kBox = 8 * 128, kBoxes = kStages * kStage, kBarriers = kBoxes + 8 * 4 * kBox;

struct Sampled : Matmul {
  CUtensorMap x_map, b_map, values_map;
  Grid grid;  // whose tokens are the rows of the matrices
  const RowTile* listed;
};

DEVICE void produce(const Sampled& p, TileCoord at, PipelineState& state, uint32_t base) {
  const RowTile group = p.listed[at.matrix];
#pragma unroll 1
  for (int token = group.begin; token < group.end; token += kTokens, state.advance()) {
    const uint32_t to = base + state.index() * kStage, full = state.full(state.index());
    state.wait_until_empty();
    ptx::barrier_expect(full, kStage);
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      const int feature = i < 2 ? at.token + 64 * i : at.feature + 64 * (i - 2);
      ptx::load_box(to + i * kPanel, i < 2 ? p.x_map : p.b_map, {feature, token, 0}, full, ptx::kEvictNormal);
    }
  }
}

// Both warpgroups call this. An instruction takes 16 tokens, and those past the group's last are the next
// group's, which may not be finite.
DEVICE void clear_tail(uint32_t stage, int tokens) {
  const int thread = ptx::thread_here(), row = tokens + thread / 8 % 16;
  if (row < round_up(tokens, 16)) {
#pragma unroll
    for (int i = 0; i < kPanels; i += 2)
      ptx::store_shared(stage + (i + thread / 128) * kPanel + row * 128 + thread % 8 * 16,
                        Vector<uint32_t, 4>{});
  }
  ptx::async_fence();
  ptx::named_sync(1, 256);
}

template <typename T>
DEVICE void consume(float (&acc)[kColumns / 2], int tokens, int group, PipelineState& state, uint32_t base) {
  const auto release = [&](int index) {
    if (threadIdx.x % 32 == 0) ptx::barrier_arrive(state.empty(index));
  };
  const auto multiply = [&](int token) {
    const uint32_t stage = base + state.index() * kStage;
    ptx::wgmma</*AcrossA=*/true, /*AcrossB=*/true>(
        T{}, acc, ptx::operand(stage + group * kPanel, 128, kPanel) + token * 8,
        ptx::operand(stage + 2 * kPanel, 128, kPanel) + token * 8);
  };
  int previous = -1;
#pragma unroll 1
  for (; tokens >= kTokens; tokens -= kTokens, state.advance()) {
    state.wait_until_full();
    ptx::wgmma_fence();
#pragma unroll
    for (int token = 0; token < kTokens; token += 16) multiply(token);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (previous >= 0) release(previous);
    previous = state.index();
  }
  ptx::wgmma_wait<0>();
  if (previous >= 0) release(previous);
  if (tokens > 0) {
    state.wait_until_full();
    if (tokens % 16) clear_tail(base + state.index() * kStage, tokens);
#pragma unroll 1
    for (int token = 0; token < tokens; token += 16) {
      ptx::wgmma_fence();
      multiply(token);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
    }
    release(state.index()), state.advance();
  }
  ptx::pin(acc);
}

// Lane 4q + t has rows q and q + 8 of the word, and fetches its q-th stored value, in columns 2t and 2t + 1
// of each eight. `own` has the lane's eight words of meta.
template <typename T>
DEVICE void pick(const float (&acc)[kColumns / 2], const Vector<uint16_t, 8>& own, uint32_t boxes) {
  const int lane = ptx::thread_here() % 32, q = lane / 4, first_source = q / 2 % 2 * 16 + lane % 4;
  const uint32_t selector = q < 4 ? 0x5410 : 0x7632;
  ptx::store_shared(boxes + 3 * kBox + 16 * lane, own);
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kColumns / 8; first += 8) {
    uint32_t picked[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t codes =
          ptx::load_shared<uint32_t>(boxes + 3 * kBox + 16 * (first + i) + lane % 4 * 4) >> 2 * q;
      const float* const sums = acc + 4 * (first + i);
      const auto column = [&](int c) {
        return __shfl_sync(~0u, round_pair<T>(sums[c], sums[2 + c]),
                           first_source + 4 * (codes >> 16 * c & 3));
      };
      const uint32_t even = column(0);
      picked[i / 4][i % 4] = ptx::permute(even, column(1), selector);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ptx::store_matrices<false>(
          boxes + first / 8 * kBox + ptx::swizzle(lane % 8 * 128 + 64 * i + lane / 8 * 16), picked[i]);
  }
}

template <typename T>
__global__ void __launch_bounds__(384, 1) semi_ragged_sampled(const __grid_constant__ Sampled p) {
  const uint32_t base = ptx::shared_address(ptx::shared_memory());
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
  PipelineState state(base + kBarriers, kStages);
  if (threadIdx.x == 0) state.initialize(8);
  __syncthreads();
  if (group == 2) {
    ptx::shrink_registers<40>();
    if (warp % 4 == 0 && ptx::elect_one()) {
      for (int index = blockIdx.x; index < p.grid.count(); index += gridDim.x)
        produce(p, p.grid.tile_coord(index), state, base);
    }
  } else {
    ptx::grow_registers<232>();
    const uint32_t boxes = base + kBoxes + warp * 4 * kBox;
    const auto rows_of = [&](int index) {
      const RowTile& rows = p.listed[p.grid.tile_coord(least<int64_t>(index, p.grid.count() - 1)).matrix];
      return rows.end - rows.begin;
    };
    int next_tokens = rows_of(blockIdx.x);  // loaded a tile ahead
    for (int index = blockIdx.x; index < p.grid.count(); index += gridDim.x) {
      const TileCoord at = p.grid.tile_coord(index);
      const int tokens = __shfl_sync(~0u, next_tokens, 0), word = at.token / 16 + warp,
                column = at.feature + threadIdx.x % 32 * 8;
      next_tokens = rows_of(index + gridDim.x);
      const auto words = load<8, true>(p.meta + p.meta_offset(at.matrix) + int64_t{word} * p.n + column,
                                       word < p.words() ? p.n - column : 0);
      float acc[kColumns / 2];
#pragma unroll
      for (float& sum : acc) sum = tokens < 0 ? NAN : 0;
      ptx::pin(acc);
      consume<T>(acc, tokens, group, state, base);
      if (ptx::elect_one()) ptx::store_wait<0>();
      __syncwarp();
      pick<T>(acc, words, boxes);
      ptx::async_fence();
      __syncwarp();
      if (ptx::elect_one()) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          ptx::store_box(p.values_map, {at.feature + 64 * i, 8 * word, at.matrix}, boxes + i * kBox);
        ptx::store_commit();
      }
      __syncwarp();
    }
    if (ptx::elect_one()) ptx::store_wait<0>();
  }
}

}  // namespace

cudaError_t ragged_sampled(const Matmul& matmul, const void* b, const Device& device, cudaStream_t stream) {
  Sampled p;
  static_cast<Matmul&>(p) = matmul;
  const int rows = 8 * p.words();
  JAXSPARSE_TRY(make_map(&p.x_map, {p.x, 2, 1, p.m, p.k, p.m, p.k}, kTokens));
  JAXSPARSE_TRY(make_map(&p.b_map, {b, 2, 1, p.m, p.n, p.m, p.n}, kTokens));
  JAXSPARSE_TRY(make_map(&p.values_map, {p.out.y, 2, p.matrices, rows, p.n, rows, p.n}, 8));
  const struct {
    int matrices, m, n;
  } stack = {p.matrices, p.k, p.n};
  p.grid = Grid(stack, kColumns, kRows);
  if (p.grid.count() > kMaxDimension) return cudaErrorInvalidConfiguration;
  JAXSPARSE_TRY(list_groups({p.ragged, p.matrices, p.m}, &p.listed, stream));
  const Launch config = {stream, least<int64_t>(p.grid.count(), device.clusters[1]), 384,
                         kBarriers + kBarrierBytes, kHopperShared};
  return with_half(p.dtype,
                   [&](auto type) { return launch(semi_ragged_sampled<decltype(type)>, config, p); });
}

}  // namespace jaxsparse::semi
