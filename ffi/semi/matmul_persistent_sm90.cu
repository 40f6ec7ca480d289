// The 2:4 product on Hopper for many tokens. One block per multiprocessor takes tile after tile, and its
// producer loads the next tile while the sums of the last leave through TMA. Several tile heights are
// compiled so that the plan can make the last wave of tiles a full one. Needs rows_aligned.
#include "gemm/epilogue.cuh"
#include "semi/persistent_sm90.cuh"

namespace jaxsparse::semi {
namespace {

// Two warpgroups, and what the stages leave of shared memory as a ring of store buffers for each.
// A buffer holds 16 tokens of each of the group's M tiles.
template <int MTiles, int Tokens, int Stages>
struct PersistentTile : HopperTile<2, MTiles, Tokens, 1> {
  static constexpr int kStages = Stages, kAllStages = Stages * HopperTile<2, MTiles, Tokens, 1>::kStage;
  static constexpr int kBuffer = MTiles * 16 * 128,
                       kBuffers = (kHopperShared - kBarrierBytes - kAllStages) / (2 * kBuffer);
  static constexpr int kBarriers = kAllStages + 2 * kBuffers * kBuffer;
  static_assert(Tokens % 16 == 0 && kBuffers >= 2);
};

using Tiles = TileList<PersistentTile<1, 128, 8>, PersistentTile<1, 160, 7>, PersistentTile<1, 192, 6>,
                       PersistentTile<1, 256, 5>, PersistentTile<2, 128, 5>, PersistentTile<2, 144, 5>,
                       PersistentTile<2, 160, 5>, PersistentTile<2, 176, 5>, PersistentTile<2, 192, 5>>;

struct PersistentMatmul : ScheduledMatmul {
  CUtensorMap y_map;
};

// Below, `at` is the corner of the warpgroup's part of the tile. Of each M tile a lane holds features
// lane_feature() and 8 more; accumulator i belongs to token 8 * (i / 4) + 2 * (lane % 4) + i % 2.
DEVICE int lane_feature() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }

template <typename T, typename Tile>
DEVICE void bias_and_activate(const Matmul& p, TileCoord at, typename Tile::Acc& acc,
                              const FragmentSample (&samples)[Tile::kMTiles]) {
#pragma unroll
  for (int m_tile = 0; m_tile < Tile::kMTiles; ++m_tile) {
    const unsigned broken = samples[m_tile].broken();
    if (p.out.bias || broken) {
      const int feature = at.feature + m_tile * 64 + lane_feature();
      const unsigned own = broken >> threadIdx.x % 32 / 4;
      const float bias[] = {own & 1 ? NAN : load_bias<T>(p.out, feature, p.n),
                            own >> 8 & 1 ? NAN : load_bias<T>(p.out, feature + 8, p.n)};
#pragma unroll
      for (int i = 0; i < Tile::kTokens / 2; ++i) acc[m_tile][i] += bias[i / 2 % 2];
    }
    activate(p.out.activation, acc[m_tile]);
  }
}

// Eight lanes hold a whole 32-byte sector of a float32 row, so these need no detour through shared memory.
template <typename Tile>
DEVICE void store_float(const Matmul& p, TileCoord at, const typename Tile::Acc& acc) {
  const int feature = at.feature + lane_feature(), token = threadIdx.x % 4 * 2,
            tokens = p.m - at.token - token;
  float* row = static_cast<float*>(p.out.y) + (at.row(p) + token) * p.n + feature;
#pragma unroll
  for (int i = 0; i < Tile::kTokens / 4; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * Tile::kMTiles; ++j) {
      const int offset = j / 2 * 64 + j % 2 * 8;
      if (i / 2 * 8 + i % 2 < tokens && feature + offset < p.n)
        row[offset] = acc[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2];
    }
    row += int64_t{p.n} * (i % 2 ? 7 : 1);
  }
}

template <typename T, typename Tile>
DEVICE void store_half(const PersistentMatmul& p, TileCoord at, const typename Tile::Acc& acc, int group,
                       uint32_t buffers, int& buffer) {
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32 % 4, 0);
  const uint32_t row = ptx::swizzle((lane / 16 * 8 + lane % 8) * 128 + warp * 32 + lane / 8 % 2 * 16);
#pragma unroll
  for (int token = 0; token < Tile::kTokens; token += 16) {
    const uint32_t to = buffers + buffer * Tile::kBuffer;
    if (++buffer == Tile::kBuffers) buffer = 0;
#pragma unroll
    for (int m_tile = 0; m_tile < Tile::kMTiles; ++m_tile) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = round_pair<T>(acc[m_tile][token / 2 + 2 * i], acc[m_tile][token / 2 + 2 * i + 1]);
      ptx::store_matrices</*Transposed=*/true>(to + m_tile * 16 * 128 + row, pairs);
    }
    ptx::async_fence();
    if (warp == 0 && ptx::elect_one())
      ptx::store_wait<Tile::kBuffers - 2>();  // frees the next buffer, so one barrier serves both ends
    ptx::named_sync(1 + group, 128);
    if (warp == 0 && ptx::elect_one()) {
#pragma unroll
      for (int m_tile = 0; m_tile < Tile::kMTiles; ++m_tile) {
        ptx::store_box(p.y_map, {at.feature + m_tile * 64, at.token + token, at.matrix},
                       to + m_tile * 16 * 128);
      }
      ptx::store_commit();
    }
  }
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(384, 1) semi_matmul_persistent(const __grid_constant__ PersistentMatmul p) {
  char* const shared = ptx::shared_memory();
  const uint32_t base = ptx::shared_address(shared);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
  constexpr int kSteps = kSliceK / Tile::kBlockK;  // in a slice
  static_assert(kSteps % 2 == 0);
  Pipeline<T, Tile, /*MayMulticast=*/true> pipeline(p, base, base + Tile::kBarriers);

  pipeline.start(warp);
  if (group == Tile::kGroups) {
    ptx::shrink_registers<40>();
    if (warp % 4 == 0 && ptx::elect_one()) {
      Piece piece;
      for (int turn = 0; !(piece = p.piece(turn)).empty(); ++turn)
        pipeline.produce(pipeline.tile_coord(piece.tile), kSteps * piece.first, kSteps * piece.last);
      if (p.cluster_size > 1) pipeline.drain();
    }
  } else {
    ptx::grow_registers<232>();
    int buffer = 0;
    Piece piece;
    for (int turn = 0; !(piece = p.piece(turn)).empty(); ++turn) {
      TileCoord at = pipeline.tile_coord(piece.tile);
      at.feature += group * Tile::kMTiles * 64;
      FragmentSample samples[Tile::kMTiles];
#pragma unroll
      for (int m_tile = 0; m_tile < Tile::kMTiles; ++m_tile)
        samples[m_tile] = {p, at.matrix, at.feature + m_tile * 64 + warp % 4 * 16};
      typename Tile::Acc acc;
      pipeline.consume_overlapped(acc, group, kSteps * (piece.last - piece.first));
      if (!p.fixup.complete(acc, piece)) continue;
      bias_and_activate<T, Tile>(p, at, acc, samples);
      if (p.out.dtype == DType::kF32) {
        store_float<Tile>(p, at, acc);
      } else {
        store_half<T, Tile>(p, at, acc, group,
                            base + Tile::kAllStages + group * Tile::kBuffers * Tile::kBuffer, buffer);
      }
    }
    if (warp % 4 == 0 && ptx::elect_one()) ptx::store_wait<0>();
  }
}

template <typename T, typename Tile>
cudaError_t run(const Matmul& matmul, const Plan& plan, const Device& device, void* scratch,
                cudaStream_t stream) {
  PersistentMatmul p;
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, plan.multicast, Tile::kStages));
  JAXSPARSE_TRY(make_map(&p.y_map, {p.out.y, 2, p.matrices, p.m, p.n, p.m, p.n}, 16));
  return launch_persistent<Tile>(semi_matmul_persistent<T, Tile>, p, plan, device,
                                 Tile::kBarriers + kBarrierBytes, scratch, stream);
}

}  // namespace

const std::vector<TileShape>& persistent_tiles() { return Tiles::shapes(); }

cudaError_t matmul_persistent(const Matmul& p, const Plan& plan, const Device& device, void* scratch,
                              cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_half(p.dtype, [&](auto type) {
      return run<decltype(type), decltype(tile)>(p, plan, device, scratch, stream);
    });
  });
}

}  // namespace jaxsparse::semi
