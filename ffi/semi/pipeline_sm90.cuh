// The main loop of the Hopper kernels. One thread feeds a pipeline of stages in shared memory through TMA;
// warpgroups multiply each stage with wgmma.sp and hand it back.
//
// The sparse operand must be wgmma's first, so a block computes y transposed: [features, tokens].
#pragma once

#include "common/wgmma.cuh"
#include "semi/stage_sm90.cuh"

namespace jaxsparse::semi {

template <typename Tile, bool MayMulticast>
class Pipeline {
  using Decoder = typename Tile::Decoder;
  using T = typename Tile::T;

 public:
  DEVICE Pipeline(const HopperMatmul& p, uint32_t stages, uint32_t barriers)
      : p_(p), stages_(stages), pipe_state_(barriers, p.stages) {}

  // The whole block calls this before any load. The producer's warp follows the warpgroups that multiply.
  DEVICE void start(int warp) const {
    if (warp == 4 * Tile::kGroups && ptx::elect_one()) {
      ptx::prefetch_map(p_.values_map), ptx::prefetch_map(p_.meta_map), ptx::prefetch_map(p_.x_map.at(0));
      pipe_state_.initialize(4 * Tile::kGroups * ((Decoder::kGrouped ? 32 : 1) + multicast()));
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
    ask(static_cast<const Value*>(p_.values) + p_.values_offset(stored, Decoder::kBits),
        Decoder::kBits == 4 ? 4 : 8);
  }

  DEVICE RowTile row_tile(int index) const {
    RowTile at = kMayBeRagged<T> ? p_.grid.row_tile(index) : RowTile::of(p_.grid.tile_coord(index), p_.m);
    at.feature += half() * Tile::kFeatures;
    return at;
  }

  // One thread calls this to load steps `first` to `last` of k. With multicast, each block loads half of the
  // tokens.
  DEVICE void produce(RowTile at, int first, int last) {
    const int stored = p_.stored(at.matrix), pattern = stored / p_.sharers, skip = half() * Tile::kTokens / 2;
    int bytes =
        Tile::kScales - (Tile::kTokens - p_.x_map.rows(at.token, Tile::kTokens)) * 128 * Tile::kChunks;
    const int scale_bytes = 4 * max(0, min(Tile::kFeatures, p_.n - at.feature));
    if constexpr (Decoder::kGrouped)
      bytes += scale_bytes * (p_.scales_each_run ? Tile::kRuns : Tile::kRuns / Tile::kTurnRuns);
    const CUtensorMap& x_map = p_.x_map.at(at.token + skip);
    const bool has_tokens = at.token + skip < p_.m;
    // An M tile past the last feature loads the last real one again, which is faster than zeros.
    const int last_values = unsigned(p_.n - 1) / Tile::kBoxFeatures * Tile::kBoxFeatures,
              last_meta = unsigned(p_.n - 1) / 64 * 64;
#pragma unroll 1
    for (int step = first; step < last; ++step, pipe_state_.advance()) {
      const uint32_t to = stage(), barrier = pipe_state_.full(pipe_state_.index());
      pipe_state_.wait_until_empty();
      ptx::barrier_expect(barrier, bytes);
#pragma unroll
      for (int m_tile = 0; m_tile < Tile::kAllMTiles; ++m_tile) {
        const int feature = at.feature + 64 * m_tile;
        if (64 * m_tile % Tile::kBoxFeatures == 0) {
          ptx::load_box(to + m_tile * Tile::kMTileValues, p_.values_map,
                        {min(feature, last_values), step * Tile::kValueRows, stored}, barrier,
                        p_.weight_policy);
        }
        ptx::load_box(to + Tile::kMeta + m_tile * Tile::kMTileMeta, p_.meta_map,
                      {min(feature, last_meta), step * (Tile::kBlockK / 16), pattern}, barrier,
                      p_.weight_policy);
      }
#pragma unroll
      for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
        const uint32_t x = to + Tile::kX + chunk * Tile::kChunkX + skip * 128;
        const ptx::Corner corner = {step * Tile::kBlockK + chunk * Decoder::kChunkK, at.token + skip,
                                    at.plane};
        if (multicast()) {
          if (has_tokens) ptx::multicast_box(x, x_map, corner, barrier, /*ranks=*/0b11);
        } else {
          ptx::load_box(x, x_map, corner, barrier, ptx::kEvictNormal);
        }
      }
      if constexpr (Decoder::kGrouped) {
#pragma unroll 1
        for (int run = 0; scale_bytes > 0 && run < Tile::kRuns;
             run += p_.scales_each_run ? 1 : Tile::kTurnRuns) {
          ptx::load_bytes(to + Tile::kScales + run * Tile::kRunScales,
                          p_.groups.row(stored, step * Tile::kRuns + run, p_.n) + at.feature, scale_bytes,
                          barrier, p_.weight_policy);
        }
      }
    }
  }

  // The producer calls this last, since a block must outlive its partner's last signal to it.
  DEVICE void drain() {
    for (int i = 0; i < p_.stages; ++i, pipe_state_.advance()) pipe_state_.wait_until_empty();
  }

  // Warpgroup `group` calls this. It multiplies the next `steps` stages. To `overlap` them, it holds each
  // stage for longer, as a warpgroup that decodes always does.
  template <bool EvenSteps>
  DEVICE void consume(typename Tile::Acc& acc, int group, int steps, bool overlap) {
    if constexpr (Decoder::kGrouped) {
      with_flag(p_.scales_each_run, [&](auto each_run) { consume_decoded<each_run>(acc, group, steps); });
    } else if constexpr (Decoder::kInRegisters) {
      consume_decoded<false>(acc, group, steps);
    } else {
      overlap ? consume_overlapped<EvenSteps>(acc, group, steps) : consume_in_turn(acc, group, steps);
    }
  }

 private:
  using Codes = uint32_t[Tile::kChunks][Tile::kMTiles];

  // What a warp has loaded for one turn.
  template <bool EachRun>
  struct Loaded {
    typename Decoder::Stored chunks[Tile::kTurnChunks];
    typename Decoder::Scales scales[EachRun ? Tile::kTurnRuns : 1];
  };

  DEVICE void consume_in_turn(typename Tile::Acc& acc, int group, int steps) {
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

  // This always has a wgmma in flight.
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

  // A running wgmma keeps shared memory so busy that loads are slow. So a turn that has values to widen
  // starts the loads of the next before it multiplies.
  template <bool EachRun>
  DEVICE void consume_decoded(typename Tile::Acc& acc, int group, int steps) {
    constexpr bool kLoadsAhead = sizeof(T) == 2;
    clear(acc);
    if (steps == 0) return;
    const unsigned thread = ptx::thread_here();
    Loaded<EachRun> loaded;
    pipe_state_.copy_phase();
    if (kLoadsAhead) load(loaded, group, thread, 0);
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int index = pipe_state_.index();
      const uint32_t x = stage() + Tile::kX;
      typename Decoder::Fragments fragments[2]
                                           [Tile::kTurnChunks];  // a wgmma reads them for as long as it runs
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        if (!kLoadsAhead) load(loaded, group, thread, turn);
#pragma unroll
        for (int i = 0; i < Tile::kTurnChunks; ++i) {
          fragments[turn][i].decode(loaded.chunks[i], thread % 32, p_.values_dtype == DType::kF8);
          if constexpr (Decoder::kGrouped) {
#pragma unroll
            for (int j = 0; j < 2; ++j) fragments[turn][i].scale(j, loaded.scales[EachRun * (2 * i + j)]);
          }
        }
        if (turn == 1) pipe_state_.advance();
        if (kLoadsAhead && (turn == 0 || step + 1 < steps)) load(loaded, group, thread, 1 - turn);
        multiply(acc[turn % Tile::kMTiles], fragments[turn], x + first_chunk(turn) * Tile::kChunkX);
        ptx::wgmma_wait<1>();
        if (turn == 0 && step > 0) release(previous);
      }
      previous = index;
    }
    ptx::wgmma_wait<0>();
    release(previous);
    pipe_state_.copy_phase();
    pin(acc);
  }

  DEVICE static int first_chunk(int turn) { return turn / Tile::kMTiles * Tile::kTurnChunks; }

  template <bool EachRun>
  DEVICE void load(Loaded<EachRun>& loaded, int group, unsigned thread, int turn) const {
    const int warp = thread / 32 % 4, m_tile = group * Tile::kMTiles + turn % Tile::kMTiles;
    const uint32_t values = m_tile / 2 * 2 * Tile::kMTileValues + m_tile % 2 * 64 + warp * 16;
    const uint32_t meta = Tile::kMeta + m_tile * Tile::kMTileMeta + warp * 32, from = stage();
    if (turn == 0) pipe_state_.wait_until_full();
    // A stage starts on a period of the swizzle, so that is worked out once for all stages.
#pragma unroll
    for (int i = 0; i < Tile::kTurnChunks; ++i) {
      const int chunk = first_chunk(turn) + i, first_word = chunk * Decoder::kChunkK / 16;
      loaded.chunks[i].load(
          thread % 32,
          [&](int row) {
            return from + chunk * Decoder::kChunkRows * 128 + ptx::swizzle(values + row * 128);
          },
          [&](int word, int q) {
            return ptx::load_shared<uint32_t>(from + first_word / 8 * 1024 +
                                              ptx::swizzle(meta + (first_word % 8 + word) * 128 + 4 * q));
          });
    }
    const uint32_t scales = from + Tile::kScales + 4 * (64 * m_tile + 16 * warp) + thread % 32 / 4 * 8;
#pragma unroll
    for (int i = 0; Decoder::kGrouped && i < (EachRun ? Tile::kTurnRuns : 1); ++i)
      loaded.scales[i] =
          ptx::load_shared<typename Decoder::Scales>(scales + (2 * first_chunk(turn) + i) * Tile::kRunScales);
  }

  template <typename Fragments>
  DEVICE static void multiply(AccType<T> (&acc)[Tile::kTokens / 2], Fragments& chunks, uint32_t first_x) {
    const uint64_t first = ptx::operand(first_x);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Tile::kTurnChunks; ++i) {
      const uint64_t x = first + i * Tile::kChunkX / 16;
      ptx::wgmma_sparse<0>(T{}, acc, chunks[i].values[0], x, chunks[i].codes[0]);
      ptx::wgmma_sparse<sizeof(T) == 2>(T{}, acc, chunks[i].values[1], x + 64 / 16,
                                        chunks[i].codes[sizeof(T) == 1]);
    }
    ptx::wgmma_commit();
  }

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
    if constexpr (Decoder::kGrouped) {
      arrive_after_reads(pipe_state_.empty(index));
    } else if (lane == 0) {
      ptx::barrier_arrive(pipe_state_.empty(index));
    }
    if (lane == 1 && multicast()) ptx::barrier_arrive_in(pipe_state_.empty(index), half() ^ 1);
  }

  const HopperMatmul& p_;
  const uint32_t stages_;
  PipelineState pipe_state_;
};

}  // namespace jaxsparse::semi
