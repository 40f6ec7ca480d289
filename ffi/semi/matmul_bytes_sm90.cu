// The 2:4 product of 8-bit values on Hopper: with 16-bit x, widened in registers, or on 8-bit tensor cores.
// wgmma reads an 8-bit operand from shared memory only if its depth is contiguous, so the weights go through
// registers either way. The two kernels divide the work as their 16-bit namesakes do. Needs rows_aligned.
#include <algorithm>

#include "common/cluster_sum.cuh"
#include "common/scaled_epilogue.cuh"
#include "common/slab_epilogue.cuh"
#include "semi/byte_fragments.cuh"
#include "semi/pipeline_sm90.cuh"

namespace jaxsparse::semi {
namespace {

// Two warpgroups own Slabs slabs each. A stage is two turns for each: one slab twice, or each of two slabs.
template <int Slabs, int Tokens>
struct Outline {
  static constexpr int kSlabs = Slabs, kFeatures = 128 * Slabs, kTokens = Tokens, kDepth = 256 / Slabs;
};

using SplitTiles = TileList<Outline<1, 8>, Outline<1, 16>, Outline<1, 32>, Outline<1, 64>, Outline<1, 128>>;
using PersistentTiles = TileList<Outline<2, 128>, Outline<2, 192>>;

// As HopperTile, but values lie as [pair of slabs][stored row][128 features].
template <typename T, typename Shape>
struct ByteTile {
  static constexpr int kGroups = 2, kSlabs = Shape::kSlabs, kChunks = 2 / kSlabs, kAllSlabs = 2 * kSlabs;
  static constexpr int kValueBytes = 1, kInputBytes = sizeof(T);
  static constexpr int kFeatures = Shape::kFeatures, kTokens = Shape::kTokens,
                       kDepth = Shape::kDepth / sizeof(T);
  static constexpr int kSlabValues = kDepth / 2 * 64, kSlabMeta = kDepth / 16 * 128, kChunkX = kTokens * 128;
  static constexpr int kX = kAllSlabs * kSlabValues, kMeta = kX + kChunks * kChunkX;
  static constexpr int kLoaded = kMeta + kAllSlabs * kSlabMeta, kStage = round_up(kLoaded, 1024);

  // Beside so many other bytes.
  static constexpr int most_stages(int beside) {
    return std::min(kMaxStages, (kHopperShared - kBarrierBytes - beside) / kStage);
  }

  using Sums = Sum<T>[kSlabs][kTokens / 2];
};

template <typename T, typename Tile, bool MayPair>
class BytePipeline : public Pipeline<T, Tile, MayPair> {
  using Base = Pipeline<T, Tile, MayPair>;
  using Base::ring_;

 public:
  using Base::Base;

  // For warpgroup `group`: multiplies the next `steps` stages. Each turn loads while the one before
  // multiplies.
  DEVICE void consume(typename Tile::Sums& sums, int group, int steps) {
    this->clear(sums);
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      ring_.wait_until_full();
      ByteFragments<T> fragments[2];  // a wgmma reads them for as long as it runs
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        issue(sums[turn % Tile::kSlabs], fragments[turn], group * Tile::kSlabs + turn % Tile::kSlabs,
              turn / Tile::kSlabs);
        ptx::wgmma_wait<1>();
        if (turn == 0 && step > 0) this->release(previous);
      }
      previous = ring_.index();
    }
    ptx::wgmma_wait<0>();
    if (steps > 0) this->release(previous);
    this->pin(sums);
  }

 private:
  DEVICE void issue(Sum<T> (&sums)[Tile::kTokens / 2], ByteFragments<T>& a, int slab, int chunk) const {
    const int warp = threadIdx.x / 32 % 4, depth = chunk * a.kDepth;
    const uint32_t values = this->stage() + slab / 2 * 2 * Tile::kSlabValues + slab % 2 * 64 + warp * 16;
    const uint32_t meta = this->stage() + Tile::kMeta + slab * Tile::kSlabMeta + warp * 32;
    a.load(
        this->p_.values_dtype == DType::kF8,
        [&](int row) { return ptx::swizzle(values + (depth / 2 + row) * 128); },
        [&](int word, int q) {
          return ptx::load_shared<uint32_t>(ptx::swizzle(meta + (depth / 16 + word) * 128 + 4 * q));
        });
    const uint64_t x = ptx::operand(this->stage() + Tile::kX + chunk * Tile::kChunkX);
    ptx::wgmma_fence();
    ptx::wgmma_sparse<0>(T{}, sums, a.values[0], x, a.codes[0]);
    ptx::wgmma_sparse<sizeof(T) == 2>(T{}, sums, a.values[1], x + 64 / 16, a.codes[sizeof(T) == 1]);
    ptx::wgmma_commit();
  }
};

// Finishes a lane's sums of one slab: two neighbouring features of two tokens in every eight. Eight lanes
// write a whole sector. `at` is the corner of the slab.
template <int Count, typename S>
DEVICE void finish_slab(const Matmul& p, Place at, const S (&sums)[Count]) {
  S runs[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) runs[i] = sums[i / 4 * 4 + i % 2 * 2 + i / 2 % 2];
  const int feature = at.feature + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 * 2,
            token = at.token + threadIdx.x % 4 * 2;
  finish_runs<Count / 2, 2>(
      p.out, {p.m, p.n}, at.matrix, feature, p.n, [&](int r) { return token + r / 2 * 8 + r % 2; }, runs);
}

struct SplitMatmul : HopperMatmul {
  Divisor split;
  int barriers;  // their offset in shared memory
};

template <typename T, typename Tile>
__global__ void __launch_bounds__(256 + 32) semi_matmul_byte_split(const __grid_constant__ SplitMatmul p) {
  using Quad = Vector<Sum<T>, 4>;
  const uint32_t base = ptx::shared_address(ptx::shared_memory());
  const int part = blockIdx.x % p.split, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), split = p.split.value;
  BytePipeline<T, Tile, /*MayPair=*/false> pipeline(p, base, base + p.barriers);
  const Place at = pipeline.place(blockIdx.x / p.split);
  const int steps = ceil_div(p.k, Tile::kDepth), first = steps * part / p.split,
            last = steps * (part + 1) / p.split;

  if (warp < 4) prefetch_numbers(p.out, at.matrix, at.feature + threadIdx.x, p.n);
  pipeline.start(warp);
  typename Tile::Sums sums;
  if (warp == 8) {
    if (ptx::elect_one()) pipeline.produce(at, first, last);
  } else {
    pipeline.consume(sums, warp / 4, last - first);
  }
  __syncthreads();

  // Over the spent stages, each thread leaves its sums for the same thread of the block that finishes them.
  Quad* const mine = reinterpret_cast<Quad*>(ptx::shared_memory()) + threadIdx.x;
  if (warp < 8) {
#pragma unroll
    for (int i = 0; i < Tile::kTokens / 2; ++i) mine[i / 4 * 256].at[i % 4] = sums[0][i];
  }
  if (split > 1) ptx::cluster_sync_shared();
#pragma unroll 1
  for (int i = part; warp < 8 && 8 * i < min(Tile::kTokens, p.m - at.token); i += split) {
    const Quad total = sum_over_cluster(mine[i * 256], split);
    finish_slab(p, {at.matrix, at.token + 8 * i, at.feature + warp / 4 * 64}, total.at);
  }
  if (split > 1) ptx::cluster_sync();  // shared memory goes with its block
}

struct PersistentMatmul : HopperMatmul {
  SlabOutput result;
  int tiles;
};

// Shared memory holds the stages, the epilogue's scratch in what they leave, and the barriers.
template <typename T, typename Tile>
struct Persistent {
  static constexpr int kStages = Tile::most_stages(2 * sizeof(SlabScratch<2>));
  static constexpr int kScratch = kStages * Tile::kStage, kBarriers = kHopperShared - kBarrierBytes;
  static constexpr int kBuffers = slab_buffers(kBarriers - kScratch, Tile::kSlabs* Tile::kTokens / 32);

  using Epilogue = SlabEpilogue<T, Tile::kSlabs, Tile::kTokens, kBuffers>;
};

template <typename T, typename Tile>
__global__ void __launch_bounds__(384, 1)
    semi_matmul_byte_persistent(const __grid_constant__ PersistentMatmul p) {
  const uint32_t base = ptx::shared_address(ptx::shared_memory());
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4, shift = p.pair - 1;
  const int first = blockIdx.x >> shift, stride = gridDim.x >> shift, steps = ceil_div(p.k, Tile::kDepth);
  using Layout = Persistent<T, Tile>;
  BytePipeline<T, Tile, /*MayPair=*/true> pipeline(p, base, base + Layout::kBarriers);

  pipeline.start(warp);
  if (group == Tile::kGroups) {
    ptx::shrink_registers<24>();
    if (warp % 4 == 0 && ptx::elect_one()) {
      for (int tile = first; tile < p.tiles; tile += stride) pipeline.produce(pipeline.place(tile), 0, steps);
      if (p.pair > 1) pipeline.drain();
    }
  } else {
    ptx::grow_registers<240>();
    auto& scratch =
        reinterpret_cast<SlabScratch<Layout::kBuffers>*>(ptx::shared_memory() + Layout::kScratch)[group];
    for (int tile = first; tile < p.tiles; tile += stride) {
      Place at = pipeline.place(tile);
      at.feature += group * Tile::kSlabs * 64;
      typename Layout::Epilogue epilogue(p.result, at, scratch, 1 + group);
      typename Tile::Sums sums;
      pipeline.consume(sums, group, steps);
      epilogue.finish(sums, /*paired=*/true);
    }
    Layout::Epilogue::drain();
  }
}

template <typename T, typename Tile>
cudaError_t run_split(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  SplitMatmul p;
  // A stage is handed back only once the next has arrived, so it takes two.
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, /*paired=*/false, std::clamp(plan.stages, 2, Tile::most_stages(0))));
  p.split = Divisor(plan.split);
  p.barriers = std::max(p.stages * Tile::kStage, Tile::kFeatures * Tile::kTokens * 4);
  return launch(
      semi_matmul_byte_split<T, Tile>,
      {stream, p.grid.count() * plan.split, 256 + 32, p.barriers + kBarrierBytes, kHopperShared, plan.split},
      p);
}

template <typename T, typename Tile>
cudaError_t run_persistent(const Matmul& matmul, const Plan& plan, const Device& device,
                           cudaStream_t stream) {
  PersistentMatmul p;
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, plan.paired, Persistent<T, Tile>::kStages));
  JAXSPARSE_TRY(p.result.describe(p.out, p.matrices, {p.m, p.n}));
  if (p.grid.count() > kMaxDimension) return cudaErrorInvalidConfiguration;
  p.tiles = p.grid.count();
  const int blocks = std::min(p.tiles, device.clusters[p.pair]) * p.pair;
  return launch(semi_matmul_byte_persistent<T, Tile>,
                {stream, blocks, 384, kHopperShared, kHopperShared, p.pair}, p);
}

}  // namespace

const std::vector<TileShape>& byte_split_tiles() { return SplitTiles::shapes(); }
const std::vector<TileShape>& byte_persistent_tiles() { return PersistentTiles::shapes(); }

cudaError_t matmul_byte_split(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return SplitTiles::with(plan.tile, [&](auto shape) {
    return with_narrow(p.dtype, [&](auto type) {
      return run_split<decltype(type), ByteTile<decltype(type), decltype(shape)>>(p, plan, stream);
    });
  });
}

cudaError_t matmul_byte_persistent(const Matmul& p, const Plan& plan, const Device& device,
                                   cudaStream_t stream) {
  return PersistentTiles::with(plan.tile, [&](auto shape) {
    return with_narrow(p.dtype, [&](auto type) {
      return run_persistent<decltype(type), ByteTile<decltype(type), decltype(shape)>>(p, plan, device,
                                                                                       stream);
    });
  });
}

}  // namespace jaxsparse::semi
