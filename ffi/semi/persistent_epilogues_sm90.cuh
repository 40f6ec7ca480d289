// How a warpgroup of the persistent kernel finishes its part of a tile, whose corner is `at`. An epilogue is
// constructed before the main loop. It also divides shared memory into stages, its own buffers and barriers.
#pragma once

#include "gemm/wgmma_epilogue.cuh"
#include "semi/sample.cuh"
#include "semi/stage_sm90.cuh"

namespace jaxsparse::semi {

// This is for 16-bit values, which have no scales. Of each M tile a lane holds features lane_feature() and 8
// more; accumulator i belongs to token 8 * (i / 4) + 2 * (lane % 4) + i % 2.
//
// Results leave through TMA in boxes of 64 features by 16 tokens. What the stages leave of shared memory is a
// ring of boxes for each warpgroup. They leave in batches, each box sent by another warp, because the fence
// and barrier before a store take longer than filling a box does.
template <typename Tile>
class PlainEpilogue {
  using T = typename Tile::T;
  static constexpr int kBoxBytes = 16 * 128;
  static_assert(Tile::kTokens % 16 == 0);

 public:
  static constexpr int kStages = Tile::most_stages(4 * Tile::kGroups * kBoxBytes);
  static constexpr int kFitting =
      (kHopperShared - kBarrierBytes - kStages * Tile::kStage) / (Tile::kGroups * kBoxBytes);
  static constexpr int kBatch = kFitting >= 8 ? 4 : 2, kBatches = kFitting / kBatch;  // in a ring
  static constexpr int kRing = kBatches * kBatch * kBoxBytes,
                       kBarriers = kStages * Tile::kStage + Tile::kGroups * kRing;

  DEVICE PlainEpilogue(const Matmul& p, const WgmmaOutput&, RowTile at, int warp) {
#pragma unroll
    for (int m_tile = 0; m_tile < Tile::kMTiles; ++m_tile)
      samples_[m_tile] = {p, p.stored(at.matrix), at.feature + m_tile * 64 + warp % 4 * 16};
  }

  DEVICE void finish(const Matmul& p, const WgmmaOutput& out, RowTile at, typename Tile::Acc& acc,
                     int group) const {
    bias_and_activate(p, at, acc);
    if (p.out.dtype == DType::kF32) return store_float(p, at, acc);
    with_flag(meets_other_group(out.extent, at, Tile::kTokens),
              [&](auto meets_others) { store_half<meets_others>(out, at, acc, group); });
  }

 private:
  DEVICE static int lane_feature() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }

  DEVICE void bias_and_activate(const Matmul& p, RowTile at, typename Tile::Acc& acc) const {
#pragma unroll
    for (int m_tile = 0; m_tile < Tile::kMTiles; ++m_tile) {
      const unsigned broken = samples_[m_tile].broken();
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
  DEVICE static void store_float(const Matmul& p, RowTile at, const typename Tile::Acc& acc) {
    const int feature = at.feature + lane_feature(), token = threadIdx.x % 4 * 2,
              tokens = at.end - at.token - token, skipped = at.begin - at.token - token;
    float* row = static_cast<float*>(p.out.y) + (at.row(p) + token) * p.n + feature;
#pragma unroll
    for (int i = 0; i < Tile::kTokens / 4; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * Tile::kMTiles; ++j) {
        const int offset = j / 2 * 64 + j % 2 * 8;
        if (i / 2 * 8 + i % 2 >= skipped && i / 2 * 8 + i % 2 < tokens && feature + offset < p.n)
          row[offset] = acc[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2];
      }
      row += int64_t{p.n} * (i % 2 ? 7 : 1);
    }
  }

  template <bool MayMeetOthers>
  DEVICE static void store_half(const WgmmaOutput& out, RowTile at, const typename Tile::Acc& acc,
                                int group) {
    const uint32_t ring = ptx::shared_address(ptx::shared_memory()) + kStages * Tile::kStage + group * kRing;
    constexpr int kBoxes = Tile::kMTiles * Tile::kTokens / 16, kSlots = kBatches * kBatch;
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32 % 4, 0);
    const uint32_t row = ptx::swizzle((lane / 16 * 8 + lane % 8) * 128 + warp * 32 + lane / 8 % 2 * 16);
    if (ptx::elect_one()) ptx::store_wait<0>();  // for the last tile's
    ptx::named_sync(1 + group, 128);
#pragma unroll
    for (int first = 0; first < kBoxes; first += kBatch) {
#pragma unroll
      for (int box = first; box < least(first + kBatch, kBoxes); ++box) {
        const float* const sums = acc[box % Tile::kMTiles] + box / Tile::kMTiles * 8;
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = round_pair<T>(sums[2 * i], sums[2 * i + 1]);
        ptx::store_matrices</*Transposed=*/true>(ring + box % kSlots * kBoxBytes + row, pairs);
      }
      ptx::async_fence();
      // This frees the next batch's slots, so one barrier serves both ends.
      if (const int next = first + kBatch; next >= kSlots && next < kBoxes && ptx::elect_one())
        ptx::store_wait<kBatches - 2>();
      ptx::named_sync(1 + group, 128);
      const int box = first + warp;
      const uint32_t from = ring + (first % kSlots + warp) * kBoxBytes;
      RowTile own = at;
      own.token += box / Tile::kMTiles * 16, own.feature += box % Tile::kMTiles * 64;
      const bool sends =
          warp < kBatch && box < kBoxes && leave_to_tma<MayMeetOthers>(out, out.extent, own, from);
      if (warp < kBatch && ptx::elect_one()) {
        if (sends) ptx::store_box(out.map, {own.feature, own.token, own.plane}, from);
        ptx::store_commit();
      }
    }
  }

  FragmentSample samples_[Tile::kMTiles];
};

// This is for values that are decoded. Their main loop has no registers to spare, so scales, bias and the
// sample wait in L1.
template <typename Tile>
class DecodedEpilogue {
 public:
  static constexpr int kStages = Tile::most_stages(2 * sizeof(WgmmaScratch<2>)),
                       kBarriers = kHopperShared - kBarrierBytes;

  DEVICE DecodedEpilogue(const Matmul& p, const WgmmaOutput& out, RowTile at, int) {
    Epilogue::prefetch(out, at);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ptx::prefetch_near(p.meta + p.sample_offset(p.stored(at.matrix), i) + min(own_feature(at), p.n - 1));
  }

  DEVICE void finish(const Matmul& p, const WgmmaOutput& out, RowTile at, typename Tile::Acc& acc,
                     int group) const {
    auto& scratch = reinterpret_cast<WgmmaScratch<kBuffers>*>(ptx::shared_memory() + kScratch)[group];
    const ColumnSample<1, false> sample(p, p.stored(at.matrix), own_feature(at));
    Epilogue epilogue(out, at, scratch, 1 + group);
    epilogue.finish(acc, /*interleaved=*/true, sample.broken());
  }

 private:
  static constexpr int kScratch = kStages * Tile::kStage;
  static constexpr int kBuffers =
      m_tile_buffers(kBarriers - kScratch, ceil_div(Tile::kTokens, 32) * Tile::kMTiles);

  using Epilogue = WgmmaEpilogue<typename Tile::T, Tile::kMTiles, Tile::kTokens, kBuffers>;

  DEVICE static int own_feature(RowTile at) { return at.feature + ptx::thread_here() % 128; }
};

template <typename Tile>
using PersistentEpilogue =
    std::conditional_t<Tile::Decoder::kInRegisters, DecodedEpilogue<Tile>, PlainEpilogue<Tile>>;

}  // namespace jaxsparse::semi
