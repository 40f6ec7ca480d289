// The 2:4 product of 8-bit values on Hopper: with 16-bit x, widened in registers, or on 8-bit tensor cores.
// wgmma reads an 8-bit operand from shared memory only if it is k-major, so the weights go through registers
// either way. The two kernels divide the work as their 16-bit namesakes do. Needs rows_aligned.
#include <algorithm>

#include "gemm/split_k_epilogue.cuh"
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
using PersistentTiles =
    TileList<Outline<2, 96>, Outline<2, 128>, Outline<2, 144>, Outline<2, 176>, Outline<2, 192>>;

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
  // A running wgmma keeps shared memory so busy that loads are slow. So a turn that has values to widen
  // starts the loads of the next before it multiplies.
  static constexpr bool kLoadsAhead = sizeof(T) == 2;

 public:
  using Base::Base;

  // Warpgroup `group` calls this. It multiplies the next `steps` stages.
  DEVICE void consume(typename Tile::Acc& acc, int group, int steps) {
    this->clear(acc);
    if (steps == 0) return;
    const unsigned thread = ptx::thread_here();
    Stored8Bit<T> stored;
    pipe_state_.copy_phase();
    if (kLoadsAhead) load(stored, group, thread, 0);
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int index = pipe_state_.index();
      const uint32_t x = this->stage() + Tile::kX;
      Fragments8Bit<T> fragments[2];  // a wgmma reads them for as long as it runs
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        if (!kLoadsAhead) load(stored, group, thread, turn);
        fragments[turn].decode(stored, thread % 32, this->p_.values_dtype == DType::kF8);
        if (turn == 1) pipe_state_.advance();
        if (kLoadsAhead && (turn == 0 || step + 1 < steps)) load(stored, group, thread, 1 - turn);
        multiply(acc[turn % Tile::kMTiles], fragments[turn], x + turn / Tile::kMTiles * Tile::kChunkX);
        ptx::wgmma_wait<1>();
        if (turn == 0 && step > 0) this->release(previous);
      }
      previous = index;
    }
    ptx::wgmma_wait<0>();
    this->release(previous);
    pipe_state_.copy_phase();
    this->pin(acc);
  }

 private:
  DEVICE void load(Stored8Bit<T>& stored, int group, unsigned thread, int turn) const {
    const int warp = thread / 32 % 4, m_tile = group * Tile::kMTiles + turn % Tile::kMTiles,
              block_k = turn / Tile::kMTiles * stored.kBlockK;
    const uint32_t values = m_tile / 2 * 2 * Tile::kMTileValues + m_tile % 2 * 64 + warp * 16;
    const uint32_t meta = Tile::kMeta + m_tile * Tile::kMTileMeta + warp * 32, stage = this->stage();
    if (turn == 0) pipe_state_.wait_until_full();
    stored.load(
        thread % 32, [&](int row) { return ptx::swizzle(stage + values + (block_k / 2 + row) * 128); },
        [&](int word, int q) {
          return ptx::load_shared<uint32_t>(ptx::swizzle(stage + meta + (block_k / 16 + word) * 128 + 4 * q));
        });
  }

  DEVICE static void multiply(AccType<T> (&acc)[Tile::kTokens / 2], Fragments8Bit<T>& a, uint32_t chunk) {
    const uint64_t x = ptx::operand(chunk);
    ptx::wgmma_fence();
    ptx::wgmma_sparse<0>(T{}, acc, a.values[0], x, a.codes[0]);
    ptx::wgmma_sparse<sizeof(T) == 2>(T{}, acc, a.values[1], x + 64 / 16, a.codes[sizeof(T) == 1]);
    ptx::wgmma_commit();
  }
};

struct SplitKMatmul : HopperMatmul {
  Divisor split_k;
  int barriers;  // their offset in shared memory
};

template <typename T, typename Tile>
__global__ void __launch_bounds__(256 + 32) semi_matmul_split_k_8bit(const __grid_constant__ SplitKMatmul p) {
  const uint32_t base = ptx::shared_address(ptx::shared_memory());
  const int part = blockIdx.x % p.split_k, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  Pipeline8Bit<T, Tile, /*MayMulticast=*/false> pipeline(p, base, base + p.barriers);
  const TileCoord at = pipeline.tile_coord(blockIdx.x / p.split_k);
  const int steps = ceil_div(p.k, Tile::kBlockK), first = steps * part / p.split_k,
            last = steps * (part + 1) / p.split_k;
  const AccTile<AccType<T>, Tile::kFeatures> tile = {
      reinterpret_cast<AccType<T>*>(ptx::shared_memory())};  // over the spent stages

  if (warp < 8) pipeline.prefetch(at, first);
  if (warp < 4) prefetch_numbers(p.out, at.matrix, at.feature + threadIdx.x, p.n);
  pipeline.start(warp);
  const ColumnSample<4, true> sample(p, p.stored(at.matrix), at.feature + tile.own_feature());
  typename Tile::Acc acc;
  if (warp == 8) {
    if (ptx::elect_one()) pipeline.produce(at, first, last);
  } else {
    pipeline.consume(acc, warp / 4, last - first);
  }
  const SplitKEpilogue<AccType<T>, Tile::kFeatures, Tile::kTokens, 256 + 32> epilogue(p.out, {p.m, p.n}, at,
                                                                                      sample.broken());
  __syncthreads();
  if (warp < 8) {
#pragma unroll
    for (int token = 0; token < Tile::kTokens; token += 8)
      tile.put_fragment(token, 16 * warp, &acc[0][token / 2], /*interleaved=*/true);
  }
  epilogue.finish(tile, part, p.split_k);
}

DEVICE void prefetch_sample(const Matmul& p, int matrix, int feature) {
#pragma unroll
  for (int i = 0; i < 2; ++i) ptx::prefetch_near(p.meta + p.sample_offset(matrix, i) + min(feature, p.n - 1));
}

struct PersistentMatmul : ScheduledMatmul {
  WgmmaOutput result;
};

// Shared memory holds the stages, the epilogue's scratch in what they leave, and the barriers.
template <typename T, typename Tile>
struct Persistent {
  static constexpr int kStages = Tile::most_stages(2 * sizeof(WgmmaScratch<2>));
  static constexpr int kScratch = kStages * Tile::kStage, kBarriers = kHopperShared - kBarrierBytes;
  static constexpr int kBuffers =
      m_tile_buffers(kBarriers - kScratch, Tile::kMTiles* ceil_div(Tile::kTokens, 32));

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
    if (warp % 4 == 0 && ptx::elect_one()) p.produce(pipeline, step);
  } else {
    ptx::grow_registers<240>();
    auto& scratch =
        reinterpret_cast<WgmmaScratch<Layout::kBuffers>*>(ptx::shared_memory() + Layout::kScratch)[group];
    Piece piece;
    for (int turn = 0; !(piece = p.piece(turn)).empty(); ++turn) {
      TileCoord at = pipeline.tile_coord(piece.tile);
      at.feature += group * Tile::kMTiles * 64;
      // The main loop has no registers to spare for these numbers, so they wait in L1.
      Layout::Epilogue::prefetch(p.result, at);
      prefetch_sample(p, p.stored(at.matrix), at.feature + ptx::thread_here() % 128);
      typename Tile::Acc acc;
      pipeline.consume(acc, group, step(piece.last) - step(piece.first));
      if (p.fixup.complete<Tile>(acc, piece)) {
        const ColumnSample<1, false> sample(p, p.stored(at.matrix), at.feature + ptx::thread_here() % 128);
        typename Layout::Epilogue epilogue(p.result, at, scratch, 1 + group);
        epilogue.finish(acc, /*interleaved=*/true, sample.broken());
      }
      __syncwarp();  // which lets the compiler keep the pipeline state in uniform registers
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
  p.barriers = std::max(p.stages * Tile::kStage, AccTile<float, Tile::kFeatures>::bytes(Tile::kTokens));
  p.plan_prefetch<Tile>(p.grid.count() * plan.split_k, plan.split_k);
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
