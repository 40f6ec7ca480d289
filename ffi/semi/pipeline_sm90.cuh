// The main loop of the Hopper kernels. One thread feeds a pipeline of stages in shared memory through TMA;
// warpgroups multiply each stage with wgmma.sp and hand it back.
//
// The sparse operand must be wgmma's first, so a block computes y transposed: [features, tokens].
// TMA fills what lies past an edge with zeros, which covers a ragged k and the padding of values.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/pipeline_state.cuh"
#include "gemm/token_map.h"
#include "semi/cuda_kernels.h"
#include "semi/sample.cuh"

namespace jaxsparse::semi {

// Each of Groups warpgroups owns MTiles wgmma M tiles of 64 features. A stage holds Chunks chunks of 64 along
// k:
//   values [M tile][32 * Chunks][64], x [chunk][token][64], meta [M tile][4 * Chunks][64]
template <int Groups, int MTiles, int Tokens, int Chunks>
struct HopperTile {
  static constexpr int kGroups = Groups, kMTiles = MTiles, kChunks = Chunks, kAllMTiles = Groups * MTiles;
  static constexpr int kValueBytes = 2, kInputBytes = 2;
  static constexpr int kFeatures = 64 * kAllMTiles, kTokens = Tokens, kBlockK = 64 * Chunks;
  static constexpr int kMTileValues = 32 * 128 * Chunks, kMTileMeta = 4 * 128 * Chunks,
                       kChunkX = Tokens * 128;
  static constexpr int kX = kAllMTiles * kMTileValues, kMeta = kX + Chunks * kChunkX;
  static constexpr int kLoaded = kMeta + kAllMTiles * kMTileMeta;
  static constexpr int kStage = round_up(kLoaded, 1024);  // the period of the swizzle
  static_assert(Tokens % 8 == 0 && MTiles <= 2);

  using Acc = float[MTiles][Tokens / 2];
};

struct HopperMatmul : Matmul {
  CUtensorMap values_map, meta_map;
  TokenMap x_map;
  Grid grid;         // with multicast, each of its tiles is that of a whole cluster
  int cluster_size;  // 2 if blocks 2i and 2i + 1 are a cluster that loads its tokens once for both, else 1
  int stages;
  uint64_t weight_policy;
  int prefetched_words;  // how far along k, in 16 inputs, each block asks L2 for its weights at the start
  int prefetchers;       // the tiles along the tokens that divide those rows among them

  // The split-k kernels ask, in all, for about what memory delivers before TMA starts.
  template <typename Tile>
  void plan_prefetch(int64_t blocks, int split_k) {
    constexpr int kBytes = 2800 << 10, kWordBytes = (8 * Tile::kValueBytes + 2) * Tile::kFeatures;
    prefetchers = std::min(grid.down(), 16);
    const int64_t words_each = kBytes / kWordBytes * prefetchers / blocks;
    prefetched_words = std::min<int64_t>({words_each, 64, ceil_div(words(), split_k)});
  }

  template <typename Tile>
  cudaError_t prepare(const Matmul& p, bool multicast, int stage_count) {
    static_cast<Matmul&>(*this) = p;
    cluster_size = multicast ? 2 : 1, stages = stage_count;
    if (stages < 1 || stages > kMaxStages) return cudaErrorInvalidValue;
    grid = Grid(p, Tile::kFeatures * cluster_size, Tile::kTokens);
    // Weights that only one block reads should not push x and y out of L2.
    weight_policy = p.m <= Tile::kTokens ? ptx::kEvictFirst : ptx::kEvictNormal;
    const int stack = stored_matrices(), patterns = stack / sharers.value;
    JAXSPARSE_TRY(make_map(&values_map, {values, Tile::kValueBytes, stack, 8 * words(), n, live_rows(), n},
                           Tile::kBlockK / 2));
    JAXSPARSE_TRY(make_map(&meta_map, {meta, 2, patterns, words(), n, words(), n}, Tile::kBlockK / 16));
    return x_map.describe({x, Tile::kInputBytes, matrices, m, k, m, k}, Tile::kTokens / cluster_size);
  }
};

template <typename T, typename Tile, bool MayMulticast>
class Pipeline {
 public:
  DEVICE Pipeline(const HopperMatmul& p, uint32_t stages, uint32_t barriers)
      : p_(p), stages_(stages), pipe_state_(barriers, p.stages) {}

  // The whole block calls this before any load. The producer's warp follows the warpgroups that multiply.
  DEVICE void start(int warp) const {
    if (warp == 4 * Tile::kGroups && ptx::elect_one()) {
      ptx::prefetch_map(p_.values_map), ptx::prefetch_map(p_.meta_map), ptx::prefetch_map(p_.x_map.at(0));
      pipe_state_.initialize(4 * Tile::kGroups * (multicast() ? 2 : 1));
    }
    __syncthreads();
    if (multicast()) ptx::cluster_sync();
  }

  // TMA's first load waits for its descriptor. Meanwhile the warpgroups ask L2 for the weights from step
  // `first` on.
  DEVICE void prefetch(TileCoord at, int first) const {
    constexpr int kThreads = 128 * Tile::kGroups;
    const auto ask = [&](const auto* matrix, int rows_per_word) {
      constexpr int kLine = 128 / sizeof *matrix, kLines = Tile::kFeatures / kLine;
      const int feature = at.feature + threadIdx.x % kLines * kLine, word = first * (Tile::kBlockK / 16);
      const int last = feature < p_.n ? min(word + p_.prefetched_words, p_.words()) * rows_per_word : 0;
      const int down = p_.prefetchers;
#pragma unroll 1
      for (int row = word * rows_per_word + threadIdx.x / kLines * down + at.token / Tile::kTokens;
           row < last; row += kThreads / kLines * down)
        ptx::prefetch(matrix + int64_t{row} * p_.n + feature);
    };
    using Value = std::conditional_t<Tile::kValueBytes == 2, uint16_t, uint8_t>;
    const int stored = p_.stored(at.matrix);
    ask(p_.meta + p_.meta_offset(stored), 1);
    ask(static_cast<const Value*>(p_.values) + p_.values_offset(stored), 8);
  }

  DEVICE TileCoord tile_coord(int index) const {
    TileCoord at = p_.grid.tile_coord(index);
    at.feature += half() * Tile::kFeatures;
    return at;
  }

  // One thread calls this to load steps `first` to `last` of k. With multicast, each block loads half of the
  // tokens.
  DEVICE void produce(TileCoord at, int first, int last) {
    const int stored = p_.stored(at.matrix), pattern = stored / p_.sharers, skip = half() * Tile::kTokens / 2;
    const int bytes =
        Tile::kLoaded - (Tile::kTokens - p_.x_map.rows(at.token, Tile::kTokens)) * 128 * Tile::kChunks;
    const CUtensorMap& x_map = p_.x_map.at(at.token + skip);
    const bool has_tokens = at.token + skip < p_.m;
    // An M tile past the last feature loads the last real one again, which is faster than zeros.
    constexpr int kBoxFeatures = 128 / Tile::kValueBytes;
    const int last_values = unsigned(p_.n - 1) / kBoxFeatures * kBoxFeatures,
              last_meta = unsigned(p_.n - 1) / 64 * 64;
#pragma unroll 1
    for (int step = first; step < last; ++step, pipe_state_.advance()) {
      const uint32_t to = stage(), barrier = pipe_state_.full(pipe_state_.index());
      pipe_state_.wait_until_empty();
      ptx::barrier_expect(barrier, bytes);
#pragma unroll
      for (int m_tile = 0; m_tile < Tile::kAllMTiles; ++m_tile) {
        const int feature = at.feature + 64 * m_tile;
        if (Tile::kValueBytes == 2 || m_tile % 2 == 0) {  // a row of 8-bit values covers two M tiles
          ptx::load_box(to + m_tile * Tile::kMTileValues, p_.values_map,
                        {min(feature, last_values), step * (Tile::kBlockK / 2), stored}, barrier,
                        p_.weight_policy);
        }
        ptx::load_box(to + Tile::kMeta + m_tile * Tile::kMTileMeta, p_.meta_map,
                      {min(feature, last_meta), step * (Tile::kBlockK / 16), pattern}, barrier,
                      p_.weight_policy);
      }
#pragma unroll
      for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
        const uint32_t x = to + Tile::kX + chunk * Tile::kChunkX + skip * 128;
        const ptx::Corner corner = {step * Tile::kBlockK + chunk * (128 / Tile::kInputBytes), at.token + skip,
                                    at.matrix};
        if (multicast()) {
          if (has_tokens) ptx::multicast_box(x, x_map, corner, barrier, /*ranks=*/0b11);
        } else {
          ptx::load_box(x, x_map, corner, barrier, ptx::kEvictNormal);
        }
      }
    }
  }

  // The producer calls this last, since a block must outlive its partner's last signal to it.
  DEVICE void drain() {
    for (int i = 0; i < p_.stages; ++i, pipe_state_.advance()) pipe_state_.wait_until_empty();
  }

  // Warpgroup `group` calls this. It multiplies the next `steps` stages, and hands each back as early as it
  // can.
  DEVICE void consume(typename Tile::Acc& acc, int group, int steps) {
    clear(acc);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pipe_state_.advance()) {
      Codes codes;
      issue(acc, codes, group);
      ptx::wgmma_wait<0>();
      release(pipe_state_.index());
    }
    pin(acc);
  }

  // Works like consume with a wgmma always in flight.
  template <bool EvenSteps>
  DEVICE void consume_overlapped(typename Tile::Acc& acc, int group, int steps) {
    clear(acc);
    int previous = 0;
    for (int step = 0; step < steps; step += 2) {
      Codes codes[2];  // a wgmma reads its codes for as long as it runs
#pragma unroll
      for (int i = 0; i < 2; ++i, pipe_state_.advance()) {
        if (!EvenSteps && i > 0 && step + i == steps) break;
        issue(acc, codes[i], group);
        ptx::wgmma_wait<1>();
        if (step + i > 0) release(previous);
        previous = pipe_state_.index();
      }
    }
    ptx::wgmma_wait<0>();
    if (EvenSteps || steps > 0) release(previous);
    pin(acc);
  }

 protected:
  using Codes = uint32_t[Tile::kChunks][Tile::kMTiles];

  DEVICE bool multicast() const { return MayMulticast && p_.cluster_size == 2; }
  DEVICE int half() const { return multicast() ? blockIdx.x % 2 : 0; }
  DEVICE uint32_t stage() const { return stages_ + pipe_state_.index() * Tile::kStage; }

  DEVICE static void pin(typename Tile::Acc& acc) {
#pragma unroll
    for (auto& m_tile : acc) ptx::pin(m_tile);
  }

  DEVICE static void clear(typename Tile::Acc& acc) {
#pragma unroll
    for (auto& m_tile : acc) {
#pragma unroll
      for (auto& sum : m_tile) sum = 0;
    }
    pin(acc);
  }

  DEVICE void issue(typename Tile::Acc& acc, Codes& codes, int group) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, m_tile = group * Tile::kMTiles;
    const uint32_t from = stage();
    pipe_state_.wait_until_full();
    // Taking the rows of a matrix from (word 0, features 0-7), (word 0, features 8-15), (word 1, features
    // 0-7) and so on, and transposing, gives each lane the very register that the tensor core asks of it.
    const uint32_t row = from + Tile::kMeta + (m_tile + lane / 8 % Tile::kMTiles) * Tile::kMTileMeta +
                         lane % 8 / 2 * 128 + warp * 32 + lane % 2 * 16;
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      ptx::load_matrices_transposed(codes[chunk], ptx::swizzle(row + chunk * 4 * 128));
#pragma unroll
      for (uint32_t& code : codes[chunk]) code = ptx::sanitize_codes(code);
    }
    ptx::wgmma_fence();
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < Tile::kMTiles; ++i) {
        ptx::wgmma_sparse(T{}, acc[i],
                          ptx::operand(from + (m_tile + i) * Tile::kMTileValues + chunk * 32 * 128),
                          ptx::operand(from + Tile::kX + chunk * Tile::kChunkX), codes[chunk][i]);
      }
    }
    ptx::wgmma_commit();
  }

  // Each warp signals for itself: the end of one warp's wgmma says nothing of the other three.
  DEVICE void release(int index) const {
    const int lane = threadIdx.x % 32;
    if (lane == 0) ptx::barrier_arrive(pipe_state_.empty(index));
    if (lane == 1 && multicast()) ptx::barrier_arrive_in(pipe_state_.empty(index), half() ^ 1);
  }

  const HopperMatmul& p_;
  const uint32_t stages_;
  PipelineState pipe_state_;
};

}  // namespace jaxsparse::semi
