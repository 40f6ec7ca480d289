// The main loop of the Hopper kernels. One thread feeds a ring of stages in shared memory through TMA;
// warpgroups multiply each stage with wgmma.sp and hand it back.
//
// The sparse operand must be wgmma's first, so a block computes y transposed: [features, tokens].
// TMA fills what lies past an edge with zeros, which covers ragged tiles and the padding of values.
#pragma once

#include "common/ring.cuh"
#include "common/wgmma.cuh"
#include "semi/cuda_kernels.h"

namespace jaxsparse::semi {

// Each of Groups warpgroups owns Slabs slabs of 64 features. A stage holds Chunks chunks of 64 along k:
//   values [slab][32 * Chunks][64 features], x [chunk][token][64], meta [slab][4 * Chunks][64 features]
template <int Groups, int Slabs, int Tokens, int Chunks>
struct HopperTile {
  static constexpr int kGroups = Groups, kSlabs = Slabs, kChunks = Chunks, kAllSlabs = Groups * Slabs;
  static constexpr int kValueBytes = 2, kInputBytes = 2;
  static constexpr int kFeatures = 64 * kAllSlabs, kTokens = Tokens, kDepth = 64 * Chunks;
  static constexpr int kSlabValues = 32 * 128 * Chunks, kSlabMeta = 4 * 128 * Chunks, kChunkX = Tokens * 128;
  static constexpr int kX = kAllSlabs * kSlabValues, kMeta = kX + Chunks * kChunkX;
  static constexpr int kLoaded = kMeta + kAllSlabs * kSlabMeta;
  static constexpr int kStage = round_up(kLoaded, 1024);  // the period of the swizzle
  static_assert(Tokens % 8 == 0 && Slabs <= 2);

  using Sums = float[Slabs][Tokens / 2];
};

struct HopperMatmul : Matmul {
  CUtensorMap values_map, meta_map, x_map;
  Grid grid;  // of the tiles of a pair, when blocks are paired
  int pair;   // 2 if blocks 2i and 2i + 1 are a cluster that loads its tokens once for both, else 1
  int stages;
  uint64_t weight_policy;

  template <typename Tile>
  cudaError_t prepare(const Matmul& p, bool paired, int stage_count) {
    static_cast<Matmul&>(*this) = p;
    pair = paired ? 2 : 1, stages = stage_count;
    if (stages < 1 || stages > kMaxStages) return cudaErrorInvalidValue;
    grid = Grid(p, Tile::kFeatures * pair, Tile::kTokens);
    // Weights that only one block reads should not push x and y out of L2.
    weight_policy = p.m <= Tile::kTokens ? ptx::kEvictFirst : ptx::kEvictNormal;
    const int patterns = matrices / sharers.value;
    JAXSPARSE_TRY(make_map(&values_map, {values, Tile::kValueBytes, matrices, 8 * words(), n, live_rows(), n},
                           Tile::kDepth / 2));
    JAXSPARSE_TRY(make_map(&meta_map, {meta, 2, patterns, words(), n, words(), n}, Tile::kDepth / 16));
    return make_map(&x_map, {x, Tile::kInputBytes, matrices, m, k, m, k}, Tile::kTokens / pair);
  }
};

template <typename T, typename Tile, bool MayPair>
class Pipeline {
 public:
  DEVICE Pipeline(const HopperMatmul& p, uint32_t stages, uint32_t barriers)
      : p_(p), stages_(stages), ring_(barriers, p.stages) {}

  // For the whole block, before any load. The producer's warp follows the warpgroups that multiply.
  DEVICE void start(int warp) const {
    if (warp == 4 * Tile::kGroups && ptx::elect_one()) {
      ptx::prefetch_map(p_.values_map), ptx::prefetch_map(p_.meta_map), ptx::prefetch_map(p_.x_map);
      ring_.initialize(4 * Tile::kGroups * (paired() ? 2 : 1));
    }
    __syncthreads();
    if (paired()) ptx::cluster_sync();
  }

  DEVICE Place place(int index) const {
    Place at = p_.grid.place(index);
    at.feature += half() * Tile::kFeatures;
    return at;
  }

  // For one thread: loads steps `first` to `last` of k. Each block of a pair loads half of the tokens.
  DEVICE void produce(Place at, int first, int last) {
    const int pattern = at.matrix / p_.sharers, skip = half() * Tile::kTokens / 2;
#pragma unroll 1
    for (int step = first; step < last; ++step, ring_.advance()) {
      const uint32_t to = stage(), barrier = ring_.full(ring_.index());
      ring_.wait_until_empty();
      ptx::barrier_expect(barrier, Tile::kLoaded);
#pragma unroll
      for (int slab = 0; slab < Tile::kAllSlabs; ++slab) {
        const int feature = at.feature + 64 * slab;
        if (Tile::kValueBytes == 2 || slab % 2 == 0) {  // a row of 8-bit values spans two slabs
          ptx::load_box(to + slab * Tile::kSlabValues, p_.values_map,
                        {feature, step * (Tile::kDepth / 2), at.matrix}, barrier, p_.weight_policy);
        }
        ptx::load_box(to + Tile::kMeta + slab * Tile::kSlabMeta, p_.meta_map,
                      {feature, step * (Tile::kDepth / 16), pattern}, barrier, p_.weight_policy);
      }
#pragma unroll
      for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
        const uint32_t x = to + Tile::kX + chunk * Tile::kChunkX + skip * 128;
        const ptx::Corner corner = {step * Tile::kDepth + chunk * (128 / Tile::kInputBytes), at.token + skip,
                                    at.matrix};
        if (paired()) {
          ptx::multicast_box(x, p_.x_map, corner, barrier, /*ranks=*/0b11);
        } else {
          ptx::load_box(x, p_.x_map, corner, barrier, ptx::kEvictNormal);
        }
      }
    }
  }

  // For the producer: a block must outlive its partner's last signal to it.
  DEVICE void drain() {
    for (int i = 0; i < p_.stages; ++i, ring_.advance()) ring_.wait_until_empty();
  }

  // For warpgroup `group`: multiplies the next `steps` stages, and hands each back as early as it can.
  DEVICE void consume(typename Tile::Sums& sums, int group, int steps) {
    clear(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      Codes codes;
      issue(sums, codes, group);
      ptx::wgmma_wait<0>();
      release(ring_.index());
    }
    pin(sums);
  }

  // The same for an even count of steps, with a wgmma always in flight.
  DEVICE void consume_overlapped(typename Tile::Sums& sums, int group, int steps) {
    clear(sums);
    int previous = 0;
    for (int step = 0; step < steps; step += 2) {
      Codes codes[2];  // a wgmma reads its codes for as long as it runs
#pragma unroll
      for (int i = 0; i < 2; ++i, ring_.advance()) {
        issue(sums, codes[i], group);
        ptx::wgmma_wait<1>();
        if (step + i > 0) release(previous);
        previous = ring_.index();
      }
    }
    ptx::wgmma_wait<0>();
    release(previous);
    pin(sums);
  }

 protected:
  using Codes = uint32_t[Tile::kChunks][Tile::kSlabs];

  DEVICE bool paired() const { return MayPair && p_.pair == 2; }
  DEVICE int half() const { return paired() ? blockIdx.x % 2 : 0; }
  DEVICE uint32_t stage() const { return stages_ + ring_.index() * Tile::kStage; }

  DEVICE static void pin(typename Tile::Sums& sums) {
#pragma unroll
    for (auto& slab : sums) ptx::pin(slab);
  }

  DEVICE static void clear(typename Tile::Sums& sums) {
#pragma unroll
    for (auto& slab : sums) {
#pragma unroll
      for (auto& sum : slab) sum = 0;
    }
    pin(sums);
  }

  DEVICE void issue(typename Tile::Sums& sums, Codes& codes, int group) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, slab = group * Tile::kSlabs;
    const uint32_t from = stage();
    ring_.wait_until_full();
    // Taking the rows of a matrix from (word 0, features 0-7), (word 0, features 8-15), (word 1, features
    // 0-7) and so on, and transposing, gives each lane the very register that the tensor core asks of it.
    const uint32_t row = from + Tile::kMeta + (slab + lane / 8 % Tile::kSlabs) * Tile::kSlabMeta +
                         lane % 8 / 2 * 128 + warp * 32 + lane % 2 * 16;
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      ptx::load_matrices_transposed(codes[chunk], ptx::swizzle(row + chunk * 4 * 128));
#pragma unroll
      for (uint32_t& code : codes[chunk]) code = ptx::mend_codes(code);
    }
    ptx::wgmma_fence();
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < Tile::kSlabs; ++i) {
        ptx::wgmma_sparse(T{}, sums[i],
                          ptx::operand(from + (slab + i) * Tile::kSlabValues + chunk * 32 * 128),
                          ptx::operand(from + Tile::kX + chunk * Tile::kChunkX), codes[chunk][i]);
      }
    }
    ptx::wgmma_commit();
  }

  // Each warp signals for itself: the end of one warp's wgmma says nothing of the other three.
  DEVICE void release(int index) const {
    const int lane = threadIdx.x % 32;
    if (lane == 0) ptx::barrier_arrive(ring_.empty(index));
    if (lane == 1 && paired()) ptx::barrier_arrive_in(ring_.empty(index), half() ^ 1);
  }

  const HopperMatmul& p_;
  const uint32_t stages_;
  Ring ring_;
};

}  // namespace jaxsparse::semi
