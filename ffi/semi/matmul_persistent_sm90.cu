// The 2:4 product on Hopper for many tokens. One block per multiprocessor takes tile after tile, and its
// producer loads the next tile while the sums of the last leave through TMA. Several tile heights are
// compiled so that the plan can make the last wave of tiles a full one. Needs rows_aligned.
#include "gemm/epilogue.cuh"
#include "semi/persistent_sm90.cuh"

namespace jaxsparse::semi {
namespace {

// Results leave through TMA in boxes of 64 features by 16 tokens.
constexpr int kBoxBytes = 16 * 128;

// What the stages leave of shared memory is a ring of boxes for each warpgroup. They leave in batches, each
// box sent by another warp, because the fence and barrier before a store take longer than filling a box does.
template <int Groups, int MTiles, int Tokens>
struct PersistentTile : HopperTile<Groups, MTiles, Tokens, 1> {
  static constexpr int kStage = HopperTile<Groups, MTiles, Tokens, 1>::kStage,
                       kRoom = kHopperShared - kBarrierBytes;
  static constexpr int kStages = std::min(kMaxStages, (kRoom - 4 * Groups * kBoxBytes) / kStage);
  static constexpr int kFitting = (kRoom - kStages * kStage) / (Groups * kBoxBytes);
  static constexpr int kBatch = kFitting >= 8 ? 4 : 2, kBatches = kFitting / kBatch;  // in a ring
  static constexpr int kRing = kBatches * kBatch * kBoxBytes, kBarriers = kStages * kStage + Groups * kRing;
  static_assert(Tokens % 16 == 0);
};

using Tiles = TileList<PersistentTile<2, 1, 80>, PersistentTile<2, 1, 96>, PersistentTile<2, 1, 112>,
                       PersistentTile<2, 1, 128>, PersistentTile<2, 1, 144>, PersistentTile<2, 1, 176>,
                       PersistentTile<2, 1, 192>, PersistentTile<2, 1, 208>, PersistentTile<2, 1, 224>,
                       PersistentTile<2, 1, 256>, PersistentTile<3, 1, 96>, PersistentTile<3, 1, 128>,
                       PersistentTile<2, 2, 96>, PersistentTile<2, 2, 112>, PersistentTile<2, 2, 128>,
                       PersistentTile<2, 2, 144>, PersistentTile<2, 2, 160>, PersistentTile<2, 2, 176>,
                       PersistentTile<2, 2, 192>>;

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
                       uint32_t ring) {
  constexpr int kBoxes = Tile::kMTiles * Tile::kTokens / 16, kSlots = Tile::kBatches * Tile::kBatch;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32 % 4, 0);
  const uint32_t row = ptx::swizzle((lane / 16 * 8 + lane % 8) * 128 + warp * 32 + lane / 8 % 2 * 16);
  if (ptx::elect_one()) ptx::store_wait<0>();  // for the last tile's
  ptx::named_sync(1 + group, 128);
#pragma unroll
  for (int first = 0; first < kBoxes; first += Tile::kBatch) {
#pragma unroll
    for (int box = first; box < least(first + Tile::kBatch, kBoxes); ++box) {
      const float* const sums = acc[box % Tile::kMTiles] + box / Tile::kMTiles * 8;
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = round_pair<T>(sums[2 * i], sums[2 * i + 1]);
      ptx::store_matrices</*Transposed=*/true>(ring + box % kSlots * kBoxBytes + row, pairs);
    }
    ptx::async_fence();
    // This frees the next batch's slots, so one barrier serves both ends.
    if (const int next = first + Tile::kBatch; next >= kSlots && next < kBoxes && ptx::elect_one())
      ptx::store_wait<Tile::kBatches - 2>();
    ptx::named_sync(1 + group, 128);
    const int box = first + warp, token = at.token + box / Tile::kMTiles * 16;
    if (warp < Tile::kBatch && ptx::elect_one()) {
      if (box < kBoxes && token < p.m) {
        ptx::store_box(p.y_map, {at.feature + box % Tile::kMTiles * 64, token, at.matrix},
                       ring + (first % kSlots + warp) * kBoxBytes);
      }
      ptx::store_commit();
    }
  }
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(kPersistentThreads<Tile>, 1)
    semi_matmul_persistent(const __grid_constant__ PersistentMatmul p) {
  char* const shared = ptx::shared_memory();
  const uint32_t base = ptx::shared_address(shared);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
  constexpr int kSteps = kSliceK / Tile::kBlockK;  // in a slice
  static_assert(kSteps % 2 == 0);
  Pipeline<T, Tile, /*MayMulticast=*/true> pipeline(p, base, base + Tile::kBarriers);

  pipeline.start(warp);
  if (group == Tile::kGroups) {
    ptx::shrink_registers<Tile::kGroups == 2 ? 40 : 32>();
    if (warp % 4 == 0 && ptx::elect_one()) p.produce(pipeline, [](int slice) { return kSteps * slice; });
  } else {
    ptx::grow_registers<Tile::kGroups == 2 ? 232 : 160>();
    Piece piece;
    for (int turn = 0; !(piece = p.piece(turn)).empty(); ++turn) {
      TileCoord at = pipeline.tile_coord(piece.tile);
      at.feature += group * Tile::kMTiles * 64;
      FragmentSample samples[Tile::kMTiles];
#pragma unroll
      for (int m_tile = 0; m_tile < Tile::kMTiles; ++m_tile)
        samples[m_tile] = {p, p.stored(at.matrix), at.feature + m_tile * 64 + warp % 4 * 16};
      typename Tile::Acc acc;
      pipeline.template consume_overlapped</*EvenSteps=*/true>(acc, group,
                                                               kSteps * (piece.last - piece.first));
      if (!p.fixup.complete<Tile>(acc, piece)) continue;
      bias_and_activate<T, Tile>(p, at, acc, samples);
      if (p.out.dtype == DType::kF32) {
        store_float<Tile>(p, at, acc);
      } else {
        store_half<T, Tile>(p, at, acc, group, base + Tile::kStages * Tile::kStage + group * Tile::kRing);
      }
    }
    if (ptx::elect_one()) ptx::store_wait<0>();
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
