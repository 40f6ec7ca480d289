// The bitmap product x @ w on Hopper, for a middling count of tokens. Needs rows_aligned.
//
// A slab is two tiles: 64 rows of a strip. A block owns one or two strips of some tokens, and each of its
// warpgroups takes one slab of every stage. A stage passes through three kinds of warp. Two producers load it
// by TMA, one indexer for each slab scans it, and the warpgroups decode it into the registers that wgmma
// reads, a patch for each warp. So a slab is decoded once for all the block's tokens. The blocks of a cluster
// split k, and add their sums in a fixed order.
#include "bitmap/cuda_kernels.h"
#include "bitmap/decode.cuh"
#include "common/wgmma.cuh"
#include "gemm/cost_model.h"
#include "gemm/pipeline_state.cuh"
#include "gemm/split_k_epilogue.cuh"
#include "gemm/token_map.h"

namespace jaxsparse::bitmap {
namespace {

constexpr int kSlabRows = 2 * kTileRows, kSlabWords = kSlabRows / kWordRows;

// A stage has Depth slabs of each strip.
template <int Strips, int Depth, int Tokens>
struct Tile {
  static constexpr int kStrips = Strips, kDepth = Depth, kGroups = Strips * Depth,
                       kThreads = 160 * kGroups + 64;
  static constexpr int kFeatures = Strips * kStrip, kTokens = Tokens, kBlockK = Depth * kSlabRows;
  static constexpr int kBlocks = most_tiled_blocks({kFeatures, kTokens, kBlockK});
  static constexpr bool kBorrowsRegisters = Tokens > 208;  // from the third warpgroup, for the main loop
};

using Tiles = TileList<Tile<1, 4, 8>, Tile<2, 1, 8>, Tile<1, 4, 16>, Tile<2, 1, 16>, Tile<2, 2, 16>,
                       Tile<1, 4, 32>, Tile<2, 1, 32>, Tile<2, 2, 32>, Tile<2, 1, 64>, Tile<2, 2, 64>,
                       Tile<2, 1, 128>, Tile<2, 1, 160>, Tile<2, 1, 208>, Tile<2, 1, 256>>;

// A column's entry in a slab's index has its words in each tile, and then how many values precede each of
// those.
constexpr int kBitsBytes = kSlabWords * kStrip * 2, kIndexBytes = kStrip * 16;

// Returns where that entry lies. The twist keeps the indexer's stores out of each other's banks.
DEVICE int index_entry(int column) { return 16 * (column ^ (column >> 3 & 1)); }

// Where the parts of a stage lie. x comes first, in a box for each slab along k. A slab's header has the skew
// and the count of its values.
struct StageLayout {
  int box, bits, indices, slots, slot, headers, bytes;

  constexpr StageLayout(TileShape tile, int values_size)
      : box(tile.tokens * 128),
        bits(tile.block_k / kSlabRows * box),
        indices(bits + slabs(tile) * kBitsBytes),
        slots(indices + slabs(tile) * kIndexBytes),
        slot(slot_bytes(2, values_size)),
        headers(slots + slabs(tile) * slot),
        bytes(round_up(headers + slabs(tile) * 8, 1024)) {}

  static constexpr int slabs(TileShape tile) { return tile.features * tile.block_k / (2 * kTileEntries); }
};

// After the stages come the pipeline's barriers, then one for each stage that says it is indexed, and a flag
// for each indexer that says it met a broken slab.
constexpr int kFlags = kBarrierBytes + 8 * kMaxStages, kTailBytes = kFlags + 16;
static_assert(1024 + kTailBytes <= kSharedPerBlock);

struct TiledMatmul : Matmul {
  TokenMap x_map;
  CUtensorMap bits_map;
  Grid grid;
  Divisor split_k;
  uint64_t weight_policy;
  int stages, tail;  // the tail's offset in shared memory
};

template <typename T, int Size, typename Tile>
class Pipeline {
  static constexpr StageLayout kLayout = {{Tile::kFeatures, Tile::kTokens, Tile::kBlockK}, Size};
  static constexpr int kGroups = Tile::kGroups, kBox = kLayout.box, kBits = kLayout.bits,
                       kIndices = kLayout.indices, kSlots = kLayout.slots, kSlot = kLayout.slot,
                       kHeaders = kLayout.headers, kStage = kLayout.bytes;
  static constexpr int kBatch = 32 / kGroups;

 public:
  using Acc = float[Tile::kTokens / 2];

  // The block takes steps `first` to `last` along k.
  DEVICE Pipeline(const TiledMatmul& p, RowTile at, int first, int last)
      : p_(p),
        at_(at),
        first_(first),
        last_(last),
        base_(ptx::shared_address(ptx::shared_memory())),
        state_(base_ + p.tail, p.stages) {}

  // One thread calls this before a barrier of the block.
  DEVICE void initialize() const {
    ptx::prefetch_map(p_.bits_map), ptx::prefetch_map(p_.x_map.at(at_.token));
#pragma unroll 1
    for (int i = 0; i < p_.stages; ++i) ptx::barrier_init(indexed(i), 32 * kGroups);
    state_.initialize(128 * kGroups, /*producers=*/kGroups + 1);
  }

  // The lanes of the warp that loads values hold the offsets of kBatch steps, a slab each.
  DEVICE Ends load_offsets(int matrix, int step) const {
    const int lane = threadIdx.x % 32, group = lane % kGroups;
    if ((step += lane / kGroups) >= last_) return {};
    return {p_, p_.offsets_of(matrix), at_.feature / kStrip + group / Tile::kDepth,
            2 * (step * Tile::kDepth + group % Tile::kDepth), 2};
  }

  // The warp that loads values calls this, with the offsets of the first batch.
  DEVICE void load_values(int matrix, Ends offsets) {
    const int lane = threadIdx.x % 32, slot = kSlots + lane % kGroups * kSlot + kLead;
    const int64_t end = p_.values_offset(p_.stored_matrices()) * Size;
#pragma unroll 1
    for (int batch = first_; batch < last_; batch += kBatch) {
      const Source<Size> source(p_, matrix, offsets, 2);
      offsets = load_offsets(matrix, batch + kBatch);
      const char* const from = static_cast<const char*>(p_.values) + source.start;
      // TMA copies 16 bytes at a time, so the lane itself copies what is left at the end of the last matrix.
      const int rounded = round_up(source.bytes(), 16);
      const int by_tma = source.start + rounded <= end ? rounded : source.bytes() / 16 * 16;
#pragma unroll 1
      for (int step = batch; step < min(batch + kBatch, last_); ++step, state_.advance()) {
        const uint32_t full = state_.full(state_.index());
        state_.wait_until_empty();
        if (lane / kGroups == step - batch) {
          ptx::barrier_expect_more(full, by_tma);
          if (by_tma) ptx::load_bytes(stage() + slot, from, by_tma, full, p_.weight_policy);
          in_stage<Vector<int, 2>>(kHeaders)[lane % kGroups] = {{source.skew, source.count}};
#pragma unroll 1
          for (int i = by_tma; i < source.bytes(); ++i) in_stage<char>(slot)[i] = from[i];
          ptx::barrier_arrive(full);
        }
        __syncwarp();
      }
    }
  }

  // One thread calls this, to load the bits and x.
  DEVICE void load_boxes(int matrix) {
    const int bytes = kGroups * kBitsBytes + Tile::kDepth * 128 * p_.x_map.rows(at_.token, Tile::kTokens);
#pragma unroll 1
    for (int step = first_; step < last_; ++step, state_.advance()) {
      const uint32_t full = state_.full(state_.index());
      state_.wait_until_empty();
      ptx::barrier_expect(full, bytes);
#pragma unroll
      for (int i = 0; i < Tile::kStrips; ++i) {
        ptx::load_box(stage() + kBits + i * Tile::kDepth * kBitsBytes, p_.bits_map,
                      {at_.feature + i * kStrip, step * Tile::kDepth * kSlabWords, matrix / p_.sharers}, full,
                      ptx::kEvictNormal);
      }
#pragma unroll
      for (int i = 0; i < Tile::kDepth; ++i) {
        ptx::load_box(stage() + i * kBox, p_.x_map.at(at_.token),
                      {(step * Tile::kDepth + i) * kSlabRows, at_.token, at_.plane}, full, ptx::kEvictNormal);
      }
    }
  }

  // The indexer's warp of each group calls this.
  DEVICE void index(int matrix, int group) {
    bool sound = !p_.is_broken(matrix);
#pragma unroll 1
    for (int step = first_; step < last_; ++step, state_.advance()) {
      state_.wait_until_full();
      uint32_t words[kSlabWords];
#pragma unroll
      for (int i = 0; i < kSlabWords; ++i) {
        const int offset = kBits + group * kBitsBytes + i * 128 + threadIdx.x % 32 * 4;
        words[i] = ptx::load_shared<uint32_t>(stage() + ptx::swizzle(offset));
      }
      const Vector<int, 2> header = in_stage<Vector<int, 2>>(kHeaders)[group];
      const TileScan upper(words[0], words[1]), lower(words[2], words[3]);
      const uint32_t before = uint32_t(header.at[0]) / Size * 0x10001;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        *in_stage<Vector<uint32_t, 4>>(kIndices + group * kIndexBytes +
                                       index_entry(threadIdx.x % 32 * 2 + i)) = {
            {upper.words[i], lower.words[i], upper.starts[i] + before,
             lower.starts[i] + before + upper.count * 0x10001}};
      }
      sound &= upper.count + lower.count == header.at[1];
      if (step == last_ - 1 && threadIdx.x % 32 == 0) flag(group) = !sound;
      ptx::barrier_arrive(indexed(state_.index()));
    }
  }

  // Warpgroup `group` calls this.
  DEVICE void consume(Acc& acc, int group) {
#pragma unroll
    for (int i = 0; i < Tile::kTokens / 2; ++i) acc[i] = 0;
    if (first_ == last_) return;
    if constexpr (Size == 1) {
      with_flag(p_.values_dtype == DType::kF8, [&](auto fp8) { multiply(acc, group, fp8); });
    } else {
      multiply(acc, group, false);
    }
    const bool broken = flag(group);
#pragma unroll
    for (int i = 0; i < Tile::kTokens / 2; ++i) acc[i] = broken ? NAN : acc[i];
  }

 private:
  DEVICE uint32_t stage() const { return base_ + state_.index() * kStage; }
  DEVICE uint32_t indexed(int index) const { return base_ + p_.tail + kBarrierBytes + 8 * index; }

  DEVICE int& flag(int group) const {
    return reinterpret_cast<int*>(ptx::shared_memory() + p_.tail + kFlags)[group];
  }

  template <typename E>
  DEVICE E* in_stage(int offset) const {
    return reinterpret_cast<E*>(ptx::shared_memory() + state_.index() * kStage + offset);
  }

  // A lane's two entries in the index of a slab.
  struct Slab {
    Vector<uint32_t, 4> entries[2];
    uint32_t values;

    DEVICE void load(Patch<Size>& patch, int tile) const {
      patch.load(entries[0].at[tile], entries[1].at[tile], [&](int row, int j) {
        const Vector<uint32_t, 4>& entry = entries[j % 2];
        return ptx::dot_halves(entry.at[2 + tile], Size << 8 * row, values) +
               Size * __popc(entry.at[tile] & patch.before_middle(row, j, threadIdx.x % 4));
      });
    }
  };

  DEVICE Slab wait_for_slab(int group) const {
    ptx::barrier_wait(indexed(state_.index()), state_.phase());
    const uint32_t index = stage() + kIndices + group * kIndexBytes;
    const int column = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    return {{ptx::load_shared<Vector<uint32_t, 4>>(index + index_entry(column)),
             ptx::load_shared<Vector<uint32_t, 4>>(index + index_entry(column + 8))},
            stage() + kSlots + group * kSlot + kLead};
  }

  // Decodes each tile while the one before it is being multiplied.
  DEVICE void multiply(Acc& acc, int group, bool fp8) {
    int previous = 0;
#pragma unroll 1
    for (int step = first_; step < last_; ++step, previous = state_.index(), state_.advance()) {
      const Slab slab = wait_for_slab(group);
      const uint64_t x = ptx::operand(stage() + group % Tile::kDepth * kBox);
      uint32_t a[2][2][4];  // a wgmma reads them for as long as it runs
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        Patch<Size> patch;
        slab.load(patch, tile);
        patch.template fragments<T>(a[tile], fp8, 6 - threadIdx.x % 4 * 2);
        ptx::wgmma_fence();
        ptx::wgmma<false>(T{}, acc, a[tile][0], x + 4 * tile);
        ptx::wgmma<false>(T{}, acc, a[tile][1], x + 4 * tile + 2);
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (tile == 0 && step > first_) arrive_after_reads(state_.empty(previous));
      }
    }
    ptx::wgmma_wait<0>();
    ptx::pin(acc);
  }

  const TiledMatmul& p_;
  const RowTile at_;
  const int first_, last_;
  const uint32_t base_;
  PipelineState state_;
};

template <typename T, int Size, typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    bitmap_matmul_tiled(const __grid_constant__ TiledMatmul p) {
  const int part = blockIdx.x % p.split_k, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
  const bool consumer = group < Tile::kGroups;
  const int producer = warp - 5 * Tile::kGroups;
  const RowTile at = p.grid.row_tile(blockIdx.x / p.split_k);
  if (at.empty()) return;
  const int steps = ceil_div(p.k, Tile::kBlockK), first = steps * part / p.split_k,
            matrix = p.stored(at.matrix);
  Pipeline<T, Size, Tile> pipeline(p, at, first, steps * (part + 1) / p.split_k);

  Ends offsets;
  if (producer == 0) offsets = pipeline.load_offsets(matrix, first);
  if (producer == 1 && ptx::elect_one()) pipeline.initialize();
  if (threadIdx.x < Tile::kFeatures) prefetch_numbers(p.out, at.matrix, at.feature + threadIdx.x, p.n);
  __syncthreads();
  // The sums go over the spent stages, a tile for each slab along k.
  const AccTile<float, Tile::kFeatures> tile = {reinterpret_cast<float*>(ptx::shared_memory())};
  if (consumer) {
    if constexpr (Tile::kBorrowsRegisters) ptx::grow_registers<216>();
    typename decltype(pipeline)::Acc acc;
    pipeline.consume(acc, group);
    ptx::named_sync(1, 128 * Tile::kGroups);
#pragma unroll
    for (int token = 0; token < Tile::kTokens; token += 8) {
      tile.put_fragment(group % Tile::kDepth * Tile::kTokens + token,
                        group / Tile::kDepth * kStrip + warp % 4 * 16, &acc[token / 2]);
    }
    if constexpr (Tile::kBorrowsRegisters) ptx::shrink_registers<168>();
  } else {
    if constexpr (Tile::kBorrowsRegisters) ptx::shrink_registers<72>();
    if (producer == 0) {
      pipeline.load_values(matrix, offsets);
    } else if (producer == 1) {
      if (ptx::elect_one()) pipeline.load_boxes(matrix);
    } else {
      pipeline.index(matrix, warp - 4 * Tile::kGroups);
    }
    __syncwarp();
    if constexpr (Tile::kBorrowsRegisters) ptx::named_sync(2, 128), ptx::grow_registers<168>();
  }
  const SplitKEpilogue<float, Tile::kFeatures, Tile::kTokens, Tile::kThreads> epilogue(p.out, {p.m, p.n}, at,
                                                                                       0);
  if constexpr (Tile::kDepth > 1) {
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < Tile::kTokens * tile.kQuads; i += Tile::kThreads) {
      const int token = i / tile.kQuads, feature = i % tile.kQuads * 4;
      tile.quad(token, feature) = tile.sum_of_parts(token, feature, Tile::kTokens, Tile::kDepth);
    }
  }
  epilogue.finish(tile, part, p.split_k);
}

template <typename T, int Size, typename Tile>
cudaError_t run(const Matmul& matmul, const Plan& plan, cudaStream_t stream) {
  TiledMatmul p;
  static_cast<Matmul&>(p) = matmul;
  const int patterns = p.stored_matrices() / p.sharers;
  JAXSPARSE_TRY(p.x_map.describe({p.x, 2, p.planes(), p.m, p.k, p.m, p.k}, Tile::kTokens));
  JAXSPARSE_TRY(make_map(&p.bits_map, {p.bits, 2, patterns, p.words(), p.n, p.words(), p.n},
                         Tile::kDepth * kSlabWords));
  JAXSPARSE_TRY(
      make_grid(&p.grid, matmul, p.n, Tile::kFeatures, Tile::kTokens, /*whole_boxes=*/true, stream));
  p.weight_policy = evened(matmul).m > Tile::kTokens ? ptx::kEvictNormal : ptx::kEvictFirst;
  p.split_k = Divisor(plan.split_k);
  p.stages = std::clamp(plan.stages, 2, tiled_stages(p, plan.tile, 1));
  p.tail = std::max(p.stages * StageLayout(plan.tile, Size).bytes,
                    AccTile<float, Tile::kFeatures>::bytes(Tile::kDepth * Tile::kTokens));
  return launch(bitmap_matmul_tiled<T, Size, Tile>,
                {stream, p.grid.count() * plan.split_k, Tile::kThreads, p.tail + kTailBytes, kHopperShared,
                 plan.split_k},
                p);
}

}  // namespace

const std::vector<TileShape>& tiled_tiles() { return Tiles::shapes(); }

int tiled_stages(const Matmul& p, const TileShape& tile, int blocks) {
  const int room = kSharedPerMultiprocessor / blocks - kSharedPerBlock;
  return std::min(kMaxStages, room / StageLayout(tile, size_of(p.values_dtype)).bytes);
}

cudaError_t matmul_tiled(const Matmul& p, const Plan& plan, cudaStream_t stream) {
  return Tiles::with(plan.tile, [&](auto tile) {
    return with_half_types(p, tile, [&](auto, auto type, auto size) {
      return run<decltype(type), decltype(size)::value, decltype(tile)>(p, plan, stream);
    });
  });
}

}  // namespace jaxsparse::bitmap
