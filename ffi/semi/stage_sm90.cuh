// The tiles of the Hopper kernels, how a stage of one lies in shared memory, and the argument that describes
// its operands to TMA. TMA fills what lies past an edge with zeros, which covers a ragged k and the padding
// of values.
#pragma once

#include "gemm/pipeline_state.cuh"
#include "gemm/token_map.h"
#include "semi/cuda_kernels.h"
#include "semi/decoder.cuh"

namespace jaxsparse::semi {

// Each of Warpgroups owns MTiles wgmma M tiles of 64 features. A stage holds Chunks chunks along k.
template <int Warpgroups, int MTiles, int Tokens, int Chunks>
struct HopperTile {
  static constexpr int kGroups = Warpgroups, kMTiles = MTiles, kAllMTiles = Warpgroups * MTiles;
  static constexpr int kFeatures = 64 * kAllMTiles, kTokens = Tokens, kChunks = Chunks;
  static constexpr int kBlockK = 64 * Chunks;  // if x has 16 bits
  static_assert(Tokens % 8 == 0 && MTiles <= 2);
};

// A tile with its decoder. A row of values has 128 bytes, which is one M tile or two. A stage holds
//   values [box of features][stored row][128 bytes], x [chunk][token][128 bytes], meta [M tile][word][64],
//   and any scales [run][feature]
template <typename D, typename Tile>
struct Staged : Tile {
  using Decoder = D;
  using T = typename D::T;
  static constexpr int kBlockK = D::kChunkK * Tile::kChunks, kRuns = kBlockK / kRun;
  static constexpr int kValueBytes = D::kInRegisters ? 1 : 2, kBoxFeatures = 128 / kValueBytes;
  static constexpr int kValueRows = D::kChunkRows * Tile::kChunks,
                       kMTileValues = kValueRows * 64 * kValueBytes;
  static constexpr int kMTileMeta = kBlockK / 16 * 128, kChunkX = Tile::kTokens * 128;
  static constexpr int kX = Tile::kAllMTiles * kMTileValues, kMeta = kX + Tile::kChunks * kChunkX;
  static constexpr int kScales = kMeta + Tile::kAllMTiles * kMTileMeta, kRunScales = 4 * Tile::kFeatures;
  // This is rounded to the period of the swizzle.
  static constexpr int kStage = round_up(kScales + D::kGrouped * kRuns * kRunScales, 1024);

  // A warpgroup that decodes takes two turns at a stage: one M tile twice, or each of two.
  static constexpr int kTurnChunks = Tile::kChunks * Tile::kMTiles / 2, kTurnRuns = 2 * kTurnChunks;

  // Beside so many other bytes.
  static constexpr int most_stages(int beside) {
    return std::min(kMaxStages, (kHopperShared - kBarrierBytes - beside) / kStage);
  }

  using Acc = AccType<T>[Tile::kMTiles][Tile::kTokens / 2];
};

struct HopperMatmul : Matmul {
  CUtensorMap values_map, meta_map;
  TokenMap x_map;
  Grid grid;         // with multicast, each of its tiles is that of a whole cluster
  int cluster_size;  // 2 if blocks 2i and 2i + 1 are a cluster that loads its tokens once for both, else 1
  int stages;
  bool scales_each_run;  // or else a turn never spans two groups, and a stage has the scales of its first run
  uint64_t weight_policy;
  int prefetched_words;  // how far along k, in 16 inputs, each block asks L2 for its weights at the start
  int prefetchers;       // the tiles along the tokens that divide those rows among them

  // The split-k kernel asks, in all, for about what memory delivers before TMA starts.
  template <typename Tile>
  void plan_prefetch(int64_t blocks, int split_k) {
    constexpr int kBytes = 2800 << 10, kWordBytes = (Tile::Decoder::kBits + 2) * Tile::kFeatures;
    prefetchers = std::min(grid.down(), 16);
    const int64_t words_each = kBytes / kWordBytes * prefetchers / blocks;
    prefetched_words = ragged.sizes ? 0 : std::min<int64_t>({words_each, 64, ceil_div(words(), split_k)});
  }

  template <typename Tile>
  cudaError_t prepare(const Matmul& p, bool multicast, int stage_count, cudaStream_t stream) {
    constexpr int kBits = Tile::Decoder::kBits;
    static_cast<Matmul&>(*this) = p;
    cluster_size = multicast ? 2 : 1, stages = stage_count;
    if (stages < 1 || stages > kMaxStages) return cudaErrorInvalidValue;
    JAXSPARSE_TRY(
        make_grid(&grid, p, n, Tile::kFeatures * cluster_size, Tile::kTokens, /*whole_boxes=*/true, stream));
    if constexpr (Tile::Decoder::kGrouped)
      scales_each_run = groups.count > 1 && groups.runs.value % Tile::kTurnRuns;
    // Weights that only one block reads should not push x and y out of L2.
    weight_policy = evened(p).m <= Tile::kTokens ? ptx::kEvictFirst : ptx::kEvictNormal;
    const int stack = stored_matrices(), patterns = stack / sharers.value;
    JAXSPARSE_TRY(make_map(&values_map,
                           {values, Tile::kValueBytes, stack, stored_rows(kBits), n, live_rows(kBits), n},
                           Tile::kValueRows));
    JAXSPARSE_TRY(make_map(&meta_map, {meta, 2, patterns, words(), n, words(), n}, Tile::kBlockK / 16));
    return x_map.describe({x, sizeof(typename Tile::T), planes(), m, k, m, k}, Tile::kTokens / cluster_size);
  }
};

}  // namespace jaxsparse::semi
