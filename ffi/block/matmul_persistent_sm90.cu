// The block product on Hopper for many tokens, where bringing operands from L2 is the cost. A tile's features
// are two or four strips, each of one block column. Their lists are merged, so a slice of x that several
// strips need arrives once, and two blocks on different tokens share their values by multicast. Values pass
// through registers, where they are transposed or widened, or are zeros for a strip that has none.
#include <algorithm>
#include <climits>

#include "block/cuda_kernels.h"
#include "block/fragments.cuh"
#include "block/strip_maps.h"
#include "block/tile_queue.cuh"
#include "common/wgmma.cuh"
#include "gemm/wgmma_epilogue.cuh"

namespace jaxsparse::block {
namespace {

// Each of two warpgroups owns one wgmma M tile of 64 features. Values come in squares of Side, a strip's
// width.
template <int Side>
struct StripTile {
  static constexpr int kFeatures = kGroupFeatures, kTokens = 256, kBlockK = Side, kStrips = kFeatures / Side;
};

using Tiles = TileList<StripTile<32>, StripTile<64>>;

// What the warpgroups are told about a stage.
struct alignas(16) Notice {
  static constexpr int kLast = 1 << 4, kStop = 1 << 5;

  TileCoord at;
  unsigned flags;  // a bit for each strip that has a square in it; kLast ends a tile, and kStop the kernel
};

// Shared memory starts with this. The stages follow, and then the epilogue's scratch in what they leave.
struct Front {
  Notice notices[kMaxStages];
  uint64_t barriers[2 * kMaxStages];
  TileQueue::Shared queue;

  DEVICE static Front& get() { return *reinterpret_cast<Front*>(ptx::shared_memory()); }
};

struct PersistentMatmul : QueuedMatmul {
  StripMaps maps;
  WgmmaOutput result;
  Divisor block_width, squares;  // `squares` counts along a block's k
  int square_bytes;
};

// A stage holds a slice of x, and then a square of each strip.
template <typename T, typename Tile>
struct Stages {
  static constexpr int kRow = Tile::kBlockK * sizeof(T), kSlice = Tile::kTokens * kRow,
                       kSquare = Tile::kBlockK * kRow;
  static constexpr int kPanel = Tile::kBlockK * 128;  // 64 tokens of a slice whose tokens come last
  static constexpr int kFirst = round_up(sizeof(Front), 1024), kStage = kSlice + Tile::kStrips * kSquare;
  // 8-bit products are over so soon that half a tile of results is worth a place to wait in.
  static constexpr int kFewestBuffers = sizeof(T) == 1 ? Tile::kTokens / 64 : 2;
  static constexpr int kCount =
      std::min<int>(kMaxStages, (kHopperShared - kFirst - 2 * sizeof(WgmmaScratch<kFewestBuffers>)) / kStage);
  static constexpr int kScratch = kFirst + kCount * kStage,
                       kBuffers = m_tile_buffers(kHopperShared - kScratch, Tile::kTokens / 32);
  static constexpr int kShared = kScratch + 2 * sizeof(WgmmaScratch<kBuffers>);

  const PersistentMatmul& p;
  PipelineState pipe_state = {ptx::shared_address(Front::get().barriers), kCount};

  DEVICE Notice& notice() const { return Front::get().notices[pipe_state.index()]; }
  DEVICE uint32_t slice() const {
    return ptx::shared_address(ptx::shared_memory()) + kFirst + pipe_state.index() * kStage;
  }
  DEVICE uint32_t square(int strip) const { return slice() + kSlice + strip * kSquare; }
};

// What the strips' lists have in 32 consecutive block rows, as a warp holds it.
template <int Strips>
struct Window {
  int first;              // block row
  unsigned rows[Strips];  // a bit for each block
  int stored[Strips];     // lane j has the place in values of the j-th block

  // Reads each list from next[s] on, which it moves past the window. One at least must not have ended.
  DEVICE Window(const Walk& walk, int matrix, int (&next)[Strips], const int (&end)[Strips]) {
    int own[Strips], lowest = INT_MAX;
#pragma unroll
    for (int s = 0; s < Strips; ++s) {
      const int i = min(next[s] + int(threadIdx.x % 32), walk.blocks - 1);
      own[s] = walk.crossing(matrix, i), stored[s] = walk.stored(matrix, i);
    }
#pragma unroll
    for (int s = 0; s < Strips; ++s) {
      if (next[s] + int(threadIdx.x % 32) >= end[s]) own[s] = INT_MAX;
      lowest = min(lowest, own[s]);
    }
    first = __reduce_min_sync(~0u, lowest);
#pragma unroll
    for (int s = 0; s < Strips; ++s) {
      rows[s] = __reduce_or_sync(~0u, own[s] - first < 32 ? 1u << (own[s] - first) : 0);
      next[s] += __popc(rows[s]);
    }
  }
};

// The producer is four warps. One alone could not start the loads fast enough, so all follow the lists, and
// each fills every fourth stage.
template <typename T, typename Tile>
class Producer : Stages<T, Tile> {
  using Base = Stages<T, Tile>;
  using Base::p, Base::pipe_state;
  static constexpr int kWarps = 4, kStrips = Tile::kStrips;
  static_assert(Base::kCount >= kWarps);  // or a warp could be two phases ahead of a barrier

 public:
  DEVICE Producer(const PersistentMatmul& matmul, int warp) : Base{matmul}, turn_(warp) {
    pipe_state.advance(warp);
  }

  DEVICE void load_tile(TileQueue& queue) {
    const TileCoord at = queue.tile_coord(Tile::kTokens);
    int next[kStrips], end[kStrips];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const int feature = at.feature + s * Tile::kBlockK, column = min(feature, p.n - 1) / p.block_width;
      next[s] = p.walk.start(at.matrix, column), end[s] = p.walk.start(at.matrix, column + (feature < p.n));
    }
    const auto remaining = [&] {
      bool any = false;
#pragma unroll
      for (int s = 0; s < kStrips; ++s) any |= next[s] < end[s];
      return __ballot_sync(~0u, any) != 0;
    };
    bool more = remaining();
    if (!more) queue.request(), take_turns(1, [&](int) { announce({at, Notice::kLast}); });
    while (more) {
      const Window<kStrips> window(p.walk, at.matrix, next, end);
      more = remaining();
      if (!more) queue.request();
      load_window(at, window, !more);
    }
  }

  // A block must outlive its partner's last signal to it, so every stage is awaited once more.
  DEVICE void stop() {
    take_turns(1, [&](int) { announce({{}, Notice::kStop}); });
    if (p.cluster_size == 2) take_turns(Base::kCount, [&](int) { pipe_state.wait_until_empty(); });
  }

 private:
  // Passes `count` stages, and calls fill(step) on this warp's.
  template <typename Fill>
  DEVICE void take_turns(int count, Fill fill) {
#pragma unroll 1
    for (; turn_ < count; turn_ += kWarps, pipe_state.advance(kWarps)) fill(turn_);
    turn_ -= count;
  }

  // A stage with no operands.
  DEVICE void announce(Notice notice) const {
    if (!ptx::elect_one()) return;
    pipe_state.wait_until_empty();
    this->notice() = notice;
    ptx::barrier_arrive(pipe_state.full(pipe_state.index()));
  }

  DEVICE void load_window(TileCoord at, const Window<kStrips>& window, bool last) {
    unsigned used = 0;
#pragma unroll
    for (const unsigned rows : window.rows) used |= rows;
    const int rank = __popc(used & ((2u << threadIdx.x % 32) - 1)) - 1,
              count = __popc(used) * p.squares.value;
    take_turns(count, [&](int step) {
      const int row = __ffs(__ballot_sync(~0u, rank == step / p.squares)) - 1;
      unsigned flags = last && step == count - 1 ? Notice::kLast : 0;
      int stored[kStrips];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        flags |= (window.rows[s] >> row & 1) << s;
        stored[s] = __shfl_sync(~0u, window.stored[s], __popc(window.rows[s] & ((1u << row) - 1)));
      }
      if (ptx::elect_one())
        load_stage({at, flags}, window.first + row, step % p.squares * Tile::kBlockK, stored);
    });
  }

  // One thread calls this to load block row `row`, from index d of k on. With multicast, each block loads
  // every other strip.
  DEVICE void load_stage(Notice notice, int row, int d, const int (&stored)[kStrips]) const {
    const TileCoord at = notice.at;
    const uint32_t barrier = pipe_state.full(pipe_state.index());
    const int input = row * p.block_k + d;
    pipe_state.wait_until_empty();
    this->notice() = notice;
    const int tokens = p.x_tokens_last ? min(max(p.m - at.token + 63, 0) / 64 * 64, Tile::kTokens)
                                       : p.maps.x.rows(at.token, Tile::kTokens);
    ptx::barrier_expect_more(barrier,
                             tokens * Base::kRow + __popc(notice.flags % Notice::kLast) * p.square_bytes);
    ptx::barrier_arrive(barrier);
    if (p.x_tokens_last) {
#pragma unroll
      for (int i = 0; i < Tile::kTokens / 64; ++i)
        if (64 * i < tokens)
          ptx::load_box(this->slice() + i * Base::kPanel, p.maps.x_tokens_last,
                        {at.token + 64 * i, input, at.matrix}, barrier, ptx::kEvictNormal);
    } else if (tokens) {
      ptx::load_box(this->slice(), p.maps.x.at(at.token), {input, at.token, at.matrix}, barrier,
                    ptx::kEvictNormal);
    }
    const unsigned own = notice.flags & (p.cluster_size == 2 ? 0b0101 << blockIdx.x % 2 : 0b1111);
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      if (!(own >> s & 1)) continue;
      const int feature = (at.feature + s * Tile::kBlockK) % p.block_width;
      const ptx::Corner corner = {p.k_last ? d : feature, p.k_last ? feature : d,
                                  at.matrix * p.walk.blocks + stored[s]};
      if (p.cluster_size == 2) {
        ptx::multicast_box(this->square(s), p.maps.of_row(p, row), corner, barrier, /*ranks=*/0b11);
      } else {
        ptx::load_box(this->square(s), p.maps.of_row(p, row), corner, barrier, ptx::kEvictNormal);
      }
    }
  }

  int turn_;  // the stages until this warp's next
};

// The consumer is one warpgroup.
template <typename T, typename Tile>
class Consumer : Stages<T, Tile> {
  using Base = Stages<T, Tile>;
  using Base::p, Base::pipe_state;
  static constexpr int kSide = Tile::kBlockK, kSteps = Base::kRow / 32;

 public:
  using Acc = AccType<T>[Tile::kTokens / 2];

  DEVICE Consumer(const PersistentMatmul& matmul, int warp) : Base{matmul}, warp_(warp) {}

  // Waits for the first stage of a tile and finds its place, or returns false if there are no more.
  DEVICE bool next_tile(TileCoord& at) {
    pipe_state.wait_until_full();
    const TileCoord& told = this->notice().at;
    at = {heard(told.matrix), heard(told.token), heard(told.feature)};
    if (heard(this->notice().flags) != Notice::kStop) return true;
    return release(), false;
  }

  DEVICE void multiply_tile(Acc& acc) {
    if constexpr (sizeof(T) == 2) {
      const bool widened = size_of(p.values_dtype) == 1;
      if (p.x_tokens_last) return widened ? follow<true, true>(acc) : follow<true, false>(acc);
      if (widened) return follow<false, true>(acc);
    }
    return follow<false, false>(acc);
  }

 private:
  // Only the lane that hands a stage back reads its notice.
  template <typename Word>
  DEVICE static Word heard(const Word& word) {
    return __shfl_sync(~0u, threadIdx.x % 32 == 0 ? word : 0, 0);
  }

  template <bool TokensLast, bool Widened>
  DEVICE void follow(Acc& acc) {
    for (unsigned flags = 0; flags < Notice::kLast; release()) {
      pipe_state.wait_until_full();
      flags = heard(this->notice().flags);
      if (flags >> (warp_ / 4 * Tile::kStrips / 2) & (kSide == 64 ? 0b1 : 0b11))
        multiply<TokensLast, Widened>(acc, flags);
    }
  }

  template <bool TokensLast, bool Widened>
  DEVICE void multiply(Acc& acc, unsigned flags) const {
    const unsigned strip = warp_ * 16 / kSide;
    const uint64_t x =
        TokensLast ? ptx::operand(this->slice(), 128, Base::kPanel) : ptx::operand(this->slice(), Base::kRow);
    uint32_t a[kSteps][4] = {};
    if (kSide == 64 || flags >> strip & 1)
      load_features<T, kSide, Widened>(a, this->square(strip), warp_ * 16 % kSide, p.k_last,
                                       p.values_dtype == DType::kF8);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      ptx::wgmma<TokensLast>(T{}, acc, a[step], x + step * (TokensLast ? 16 * 128 : 32) / 16);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
  }

  DEVICE void release() {
    const int lane = threadIdx.x % 32;
    __syncwarp();
    if (lane == 0) ptx::barrier_arrive(pipe_state.empty(pipe_state.index()));
    if (lane == 1 && p.cluster_size == 2)
      ptx::barrier_arrive_in(pipe_state.empty(pipe_state.index()), ~blockIdx.x % 2);
    pipe_state.advance();
  }

  const unsigned warp_;
};

template <typename T, typename Tile>
__global__ void __launch_bounds__(384, 1)
    block_matmul_persistent(const __grid_constant__ PersistentMatmul p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
  Front& front = Front::get();
  if (warp == 8 && ptx::elect_one()) {
    ptx::prefetch_map(p.x_tokens_last ? p.maps.x_tokens_last : p.maps.x.at(0)),
        ptx::prefetch_map(p.maps.values), ptx::prefetch_map(p.maps.edge);
    Stages<T, Tile>{p}.pipe_state.initialize(8 * p.cluster_size);
    TileQueue(p, front.queue).initialize();
  }
  __syncthreads();
  if (p.cluster_size == 2) ptx::cluster_sync();

  if (group == 2) {
    ptx::shrink_registers<72>();
    Producer<T, Tile> producer(p, warp % 4);
    ptx::wait_for_prerequisite();
    for (TileQueue queue(p, front.queue); !queue.done(); queue.advance(1 + group)) producer.load_tile(queue);
    producer.stop();
  } else {
    ptx::grow_registers<216>();
    using Layout = Stages<T, Tile>;
    using Epilogue = WgmmaEpilogue<T, 1, Tile::kTokens, Layout::kBuffers>;
    auto& scratch =
        reinterpret_cast<WgmmaScratch<Layout::kBuffers>*>(ptx::shared_memory() + Layout::kScratch)[group];
    Consumer<T, Tile> consumer(p, warp);
    for (TileCoord at; consumer.next_tile(at);) {
      at.feature += group * 64;
      // The scales of the epilogue arrive during the product.
      Epilogue epilogue(p.result, RowTile::of(at, p.m), scratch, 1 + group);
      const bool broken = p.walk.broken(at.matrix);
      typename Consumer<T, Tile>::Acc acc[1] = {};
      ptx::pin(acc[0]);
      consumer.multiply_tile(acc[0]);
      ptx::pin(acc[0]);
      epilogue.finish(acc, /*interleaved=*/sizeof(T) == 1 || size_of(p.values_dtype) == 1, broken);
      __syncwarp();  // which lets the compiler keep the pipeline state in uniform registers
    }
    Epilogue::drain();
  }
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, const Plan& plan, const Device& device, void* scratch,
                cudaStream_t stream) {
  PersistentMatmul p;
  JAXSPARSE_TRY(p.prepare(matmul, Tile::kTokens, plan.multicast, device, scratch));
  JAXSPARSE_TRY(p.maps.describe(p, Tile::kBlockK, Tile::kTokens));
  JAXSPARSE_TRY(p.result.describe(p.out, p.matrices, p.y_extent()));
  p.block_width = Divisor(p.width), p.squares = Divisor(p.block_k / Tile::kBlockK);
  p.square_bytes = Tile::kBlockK * Tile::kBlockK * size_of(p.values_dtype);

  JAXSPARSE_TRY(launch<QueuedMatmul>(block_sort_groups, {stream, p.matrices, 256, 256 * 4}, p));
  const int blocks = std::min(p.tiles, device.clusters[p.cluster_size]) * p.cluster_size;
  return launch(
      block_matmul_persistent<T, Tile>,
      {stream, blocks, 384, Stages<T, Tile>::kShared, kHopperShared, p.cluster_size, /*early=*/true}, p);
}

}  // namespace

const std::vector<TileShape>& persistent_tiles() { return Tiles::shapes(); }

cudaError_t matmul_persistent(const Matmul& p, const Plan& plan, const Device& device, void* scratch,
                              cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_narrow(p.dtype, [&](auto type) {
      return run<decltype(type), decltype(tile)>(p, plan, device, scratch, stream);
    });
  });
}

}  // namespace jaxsparse::block
