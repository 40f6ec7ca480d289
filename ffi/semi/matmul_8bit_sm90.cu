// The 2:4 product of 8-bit values on Hopper: with 16-bit x, widened in registers, or on 8-bit tensor cores.
// wgmma reads an 8-bit operand from shared memory only if it is k-major, so the weights go through registers
// either way. The two kernels divide the work as their 16-bit namesakes do. Needs rows_aligned.
#include <algorithm>

#include "gemm/scaled_epilogue.cuh"
#include "gemm/split_k_reduce.cuh"
#include "gemm/wgmma_epilogue.cuh"
#include "semi/fragments_8bit.cuh"
#include "semi/persistent_sm90.cuh"

namespace jaxsparse::semi {
namespace {

// Two warpgroups own MTiles wgmma M tiles each. In each stage they take two turns: one M tile twice, or each
// of two.
template <int MTiles, int Tokens>
struct Outline {
  static constexpr int kMTiles = MTiles, kFeatures = 128 * MTiles, kTokens = Tokens, kBlockK = 256 / MTiles;
};

using SplitKTiles = TileList<Outline<1, 8>, Outline<1, 16>, Outline<1, 32>, Outline<1, 64>, Outline<1, 96>,
                             Outline<1, 128>, Outline<1, 144>, Outline<1, 192>>;
using PersistentTiles = TileList<Outline<2, 128>, Outline<2, 160>, Outline<2, 192>>;

// Is like HopperTile, but values lie as [two M tiles][stored row][128 features].
template <typename T, typename Shape>
struct Tile8Bit {
  static constexpr int kGroups = 2, kMTiles = Shape::kMTiles, kChunks = 2 / kMTiles, kAllMTiles = 2 * kMTiles;
  static constexpr int kValueBytes = 1, kInputBytes = sizeof(T);
  static constexpr int kFeatures = Shape::kFeatures, kTokens = Shape::kTokens,
                       kBlockK = Shape::kBlockK / sizeof(T);
  static constexpr int kMTileValues = kBlockK / 2 * 64, kMTileMeta = kBlockK / 16 * 128,
                       kChunkX = kTokens * 128;
  static constexpr int kX = kAllMTiles * kMTileValues, kMeta = kX + kChunks * kChunkX;
  static constexpr int kLoaded = kMeta + kAllMTiles * kMTileMeta, kStage = round_up(kLoaded, 1024);

  // Beside so many other bytes.
  static constexpr int most_stages(int beside) {
    return std::min(kMaxStages, (kHopperShared - kBarrierBytes - beside) / kStage);
  }

  using Acc = AccType<T>[kMTiles][kTokens / 2];
};

template <typename T, typename Tile, bool MayMulticast>
class Pipeline8Bit : public Pipeline<T, Tile, MayMulticast> {
  using Base = Pipeline<T, Tile, MayMulticast>;
  using Base::pipe_state_;

 public:
  using Base::Base;

  // Warpgroup `group` calls this. It multiplies the next `steps` stages. Each turn loads while the one before
  // multiplies.
  DEVICE void consume(typename Tile::Acc& acc, int group, int steps) {
    this->clear(acc);
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pipe_state_.advance()) {
      pipe_state_.wait_until_full();
      Fragments8Bit<T> fragments[2];  // a wgmma reads them for as long as it runs
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        issue(acc[turn % Tile::kMTiles], fragments[turn], group * Tile::kMTiles + turn % Tile::kMTiles,
              turn / Tile::kMTiles);
        ptx::wgmma_wait<1>();
        if (turn == 0 && step > 0) this->release(previous);
      }
      previous = pipe_state_.index();
    }
    ptx::wgmma_wait<0>();
    if (steps > 0) this->release(previous);
    this->pin(acc);
  }

 private:
  DEVICE void issue(AccType<T> (&acc)[Tile::kTokens / 2], Fragments8Bit<T>& a, int m_tile, int chunk) const {
    const int warp = threadIdx.x / 32 % 4, block_k = chunk * a.kBlockK;
    const uint32_t values = this->stage() + m_tile / 2 * 2 * Tile::kMTileValues + m_tile % 2 * 64 + warp * 16;
    const uint32_t meta = this->stage() + Tile::kMeta + m_tile * Tile::kMTileMeta + warp * 32;
    a.load(
        this->p_.values_dtype == DType::kF8,
        [&](int row) { return ptx::swizzle(values + (block_k / 2 + row) * 128); },
        [&](int word, int q) {
          return ptx::load_shared<uint32_t>(ptx::swizzle(meta + (block_k / 16 + word) * 128 + 4 * q));
        });
    const uint64_t x = ptx::operand(this->stage() + Tile::kX + chunk * Tile::kChunkX);
    ptx::wgmma_fence();
    ptx::wgmma_sparse<0>(T{}, acc, a.values[0], x, a.codes[0]);
    ptx::wgmma_sparse<sizeof(T) == 2>(T{}, acc, a.values[1], x + 64 / 16, a.codes[sizeof(T) == 1]);
    ptx::wgmma_commit();
  }
};

// Finishes a lane's accumulators of one M tile: two neighbouring features of two tokens in every eight. Eight
// lanes write a whole sector. `at` is the corner of the M tile, and `broken` has a bit for each of the warp's
// features.
template <int Count, typename S>
DEVICE void finish_m_tile(const Matmul& p, TileCoord at, const S (&acc)[Count], unsigned broken) {
  S segments[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) segments[i] = acc[i / 4 * 4 + i % 2 * 2 + i / 2 % 2];
  const int feature = at.feature + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 * 2,
            token = at.token + threadIdx.x % 4 * 2;
  finish_segments<Count / 2, 2>(
      p.out, {p.m, p.n}, at.matrix, feature, p.n, [&](int r) { return token + r / 2 * 8 + r % 2; }, segments,
      broken >> threadIdx.x % 32 / 4 * 2);
}

struct SplitKMatmul : HopperMatmul {
  Divisor split_k;
  int barriers;  // their offset in shared memory
};

template <typename T, typename Tile>
__global__ void __launch_bounds__(256 + 32) semi_matmul_split_k_8bit(const __grid_constant__ SplitKMatmul p) {
  using Quad = Vector<AccType<T>, 4>;
  const uint32_t base = ptx::shared_address(ptx::shared_memory());
  const int part = blockIdx.x % p.split_k, warp = __shfl_sync(~0u, threadIdx.x / 32, 0),
            split_k = p.split_k.value;
  Pipeline8Bit<T, Tile, /*MayMulticast=*/false> pipeline(p, base, base + p.barriers);
  const TileCoord at = pipeline.tile_coord(blockIdx.x / p.split_k);
  const int steps = ceil_div(p.k, Tile::kBlockK), first = steps * part / p.split_k,
            last = steps * (part + 1) / p.split_k;

  if (warp < 4) prefetch_numbers(p.out, at.matrix, at.feature + threadIdx.x, p.n);
  pipeline.start(warp);
  const FragmentSample sample(p, at.matrix, at.feature + 16 * warp);
  typename Tile::Acc acc;
  if (warp == 8) {
    if (ptx::elect_one()) pipeline.produce(at, first, last);
  } else {
    pipeline.consume(acc, warp / 4, last - first);
  }
  __syncthreads();

  // Over the spent stages, each thread leaves its sums for the same thread of the block that finishes them.
  Quad* const mine = reinterpret_cast<Quad*>(ptx::shared_memory()) + threadIdx.x;
  if (warp < 8) {
#pragma unroll
    for (int i = 0; i < Tile::kTokens / 2; ++i) mine[i / 4 * 256].at[i % 4] = acc[0][i];
  }
  const unsigned broken = sample.broken();
  if (split_k > 1) ptx::cluster_sync_shared();
#pragma unroll 1
  for (int i = part; warp < 8 && 8 * i < min(Tile::kTokens, p.m - at.token); i += split_k) {
    const Quad total = reduce_over_cluster(mine[i * 256], split_k);
    finish_m_tile(p, {at.matrix, at.token + 8 * i, at.feature + warp / 4 * 64}, total.at, broken);
  }
  if (split_k > 1) ptx::cluster_sync();  // shared memory goes with its block
}

struct PersistentMatmul : ScheduledMatmul {
  WgmmaOutput result;
};

// Shared memory holds the stages, the epilogue's scratch in what they leave, and the barriers.
template <typename T, typename Tile>
struct Persistent {
  static constexpr int kStages = Tile::most_stages(2 * sizeof(WgmmaScratch<2>));
  static constexpr int kScratch = kStages * Tile::kStage, kBarriers = kHopperShared - kBarrierBytes;
  static constexpr int kBuffers = m_tile_buffers(kBarriers - kScratch, Tile::kMTiles* Tile::kTokens / 32);

  using Epilogue = WgmmaEpilogue<T, Tile::kMTiles, Tile::kTokens, kBuffers>;
};

template <typename T, typename Tile>
__global__ void __launch_bounds__(384, 1)
    semi_matmul_persistent_8bit(const __grid_constant__ PersistentMatmul p) {
  const uint32_t base = ptx::shared_address(ptx::shared_memory());
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
  const auto step = [&](int slice) {
    return min(slice * (kSliceK / Tile::kBlockK), ceil_div(p.k, Tile::kBlockK));
  };
  using Layout = Persistent<T, Tile>;
  Pipeline8Bit<T, Tile, /*MayMulticast=*/true> pipeline(p, base, base + Layout::kBarriers);

  pipeline.start(warp);
  if (group == Tile::kGroups) {
    ptx::shrink_registers<24>();
    if (warp % 4 == 0 && ptx::elect_one()) {
      Piece piece;
      for (int turn = 0; !(piece = p.piece(turn)).empty(); ++turn)
        pipeline.produce(pipeline.tile_coord(piece.tile), step(piece.first), step(piece.last));
      if (p.cluster_size > 1) pipeline.drain();
    }
  } else {
    ptx::grow_registers<240>();
    auto& scratch =
        reinterpret_cast<WgmmaScratch<Layout::kBuffers>*>(ptx::shared_memory() + Layout::kScratch)[group];
    Piece piece;
    for (int turn = 0; !(piece = p.piece(turn)).empty(); ++turn) {
      TileCoord at = pipeline.tile_coord(piece.tile);
      at.feature += group * Tile::kMTiles * 64;
      typename Layout::Epilogue epilogue(p.result, at, scratch, 1 + group);
      const ColumnSample<1, false> sample(p, at.matrix, at.feature + threadIdx.x % 128);
      typename Tile::Acc acc;
      pipeline.consume(acc, group, step(piece.last) - step(piece.first));
      if (p.fixup.complete(acc, piece)) epilogue.finish(acc, /*interleaved=*/true, sample.broken());
    }
    Layout::Epilogue::drain();
  }
}

template <typename T, typename Tile>
cudaError_t run_split_k(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  SplitKMatmul p;
  // A stage is handed back only once the next has arrived, so it takes two.
  JAXSPARSE_TRY(
      p.prepare<Tile>(matmul, /*multicast=*/false, std::clamp(plan.stages, 2, Tile::most_stages(0))));
  p.split_k = Divisor(plan.split_k);
  p.barriers = std::max(p.stages * Tile::kStage, Tile::kFeatures * Tile::kTokens * 4);
  return launch(semi_matmul_split_k_8bit<T, Tile>,
                {stream, p.grid.count() * plan.split_k, 256 + 32, p.barriers + kBarrierBytes, kHopperShared,
                 plan.split_k},
                p);
}

template <typename T, typename Tile>
cudaError_t run_persistent(const Matmul& matmul, const Plan& plan, const Device& device, void* scratch,
                           cudaStream_t stream) {
  PersistentMatmul p;
  JAXSPARSE_TRY(p.prepare<Tile>(matmul, plan.multicast, Persistent<T, Tile>::kStages));
  JAXSPARSE_TRY(p.result.describe(p.out, p.matrices, {p.m, p.n}));
  return launch_persistent<Tile>(semi_matmul_persistent_8bit<T, Tile>, p, plan, device, kHopperShared,
                                 scratch, stream);
}

}  // namespace

const std::vector<TileShape>& split_k_tiles_8bit() { return SplitKTiles::shapes(); }
const std::vector<TileShape>& persistent_tiles_8bit() { return PersistentTiles::shapes(); }

cudaError_t matmul_split_k_8bit(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return SplitKTiles::with(plan.tile, [&](auto shape) {
    return with_narrow(p.dtype, [&](auto type) {
      return run_split_k<decltype(type), Tile8Bit<decltype(type), decltype(shape)>>(p, plan, stream);
    });
  });
}

cudaError_t matmul_persistent_8bit(const Matmul& p, const Plan& plan, const Device& device, void* scratch,
                                   cudaStream_t stream) {
  return PersistentTiles::with(plan.tile, [&](auto shape) {
    return with_narrow(p.dtype, [&](auto type) {
      return run_persistent<decltype(type), Tile8Bit<decltype(type), decltype(shape)>>(p, plan, device,
                                                                                       scratch, stream);
    });
  });
}

}  // namespace jaxsparse::semi
