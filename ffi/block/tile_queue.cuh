// Hands out the tiles of a block product as multiprocessors come free, the longest first, which evens out
// block columns of very different lengths. Tiles go by bands of tokens, which stay in L2, except that groups
// far longer than the rest come before all bands: in the last one they would finish long after it.
#pragma once

#include "block/cuda_kernels.h"
#include "gemm/pipeline_state.cuh"

namespace jaxsparse::block {

// A tile is a group of features by some tokens.
struct QueuedMatmul : Matmul {
  int groups;
  int down, band;  // tiles along the tokens, in all and in a band. Paired blocks count as one.
  int tiles;
  int cluster_size;  // 2 if blocks 2i and 2i + 1 are a cluster that takes one group and shares its values,
                     // else 1
  int* taken;        // the tiles handed out after each block's first. The rest of the scratch follows.

  // How many of a matrix's groups are far longer than the rest, then all its groups from long to short.
  DEVICE int* sorted(int matrix) const { return taken + 1 + int64_t{matrix} * (1 + groups); }

  cudaError_t prepare(const Matmul& p, int tokens, bool multicast, const Device& device, void* scratch) {
    static_cast<Matmul&>(*this) = p;
    cluster_size = multicast ? 2 : 1, taken = static_cast<int*>(scratch);
    groups = ceil_div(n, kGroupFeatures), down = ceil_div(m, tokens * cluster_size);
    // x is the larger operand, so a band has only the tokens that it takes to occupy the GPU.
    band = std::min(down, ceil_div(std::clamp(device.multiprocessors / groups, 1, 8), cluster_size));
    if (double(matrices) * groups * down > kMaxDimension) return cudaErrorInvalidConfiguration;
    tiles = matrices * groups * down;
    return cudaSuccess;
  }
};

// A counting sort of one matrix's groups, by 256 threads. Groups of about one length may come in any order,
// which no result sees.
static __global__ void __launch_bounds__(256) block_sort_groups(const QueuedMatmul p) {
  ptx::launch_dependents();
  int* const starts = reinterpret_cast<int*>(ptx::shared_memory());
  const int matrix = blockIdx.x, lane = threadIdx.x % 32;
  const float per_block = 32.0f * p.walk.lines / p.walk.blocks;  // the mean falls into bucket 32 from the end
  const auto bucket = [&](int group) {
    const int first = group * kGroupFeatures / p.width,
              last = (min(p.n, (group + 1) * kGroupFeatures) - 1) / p.width + 1;
    const int blocks = max(0, p.walk.start(matrix, last) - p.walk.start(matrix, first));
    return 255 - int(fminf(255, per_block * blocks / (last - first)));
  };
  if (matrix == 0 && threadIdx.x == 0) *p.taken = 0;
  starts[threadIdx.x] = 0;
  __syncthreads();
  for (int group = threadIdx.x; group < p.groups; group += 256) atomicAdd(starts + bucket(group), 1);
  __syncthreads();
  int before = 0;
  for (int i = lane; i < threadIdx.x - lane; i += 32) before += starts[i];
  before = __reduce_add_sync(~0u, before);
#pragma unroll
  for (int i = 0; i < 31; ++i) before += i < lane ? starts[threadIdx.x - lane + i] : 0;
  __syncthreads();
  starts[threadIdx.x] = before;
  if (threadIdx.x == 256 - 3 * 32) *p.sorted(matrix) = before;  // from three times the mean on
  __syncthreads();
  for (int group = threadIdx.x; group < p.groups; group += 256)
    p.sorted(matrix)[1 + atomicAdd(starts + bucket(group), 1)] = group;
}

// The queue of tiles, as the loading warpgroup sees it. With multicast, the first block of a cluster draws
// for both, and posts the number to the second.
class TileQueue {
 public:
  struct Shared {
    uint64_t barriers[2];
    int drawn[2];  // in turn, so that a draw does not overwrite the last before all have read it
    int letter;
  };

  DEVICE TileQueue(const QueuedMatmul& p, Shared& shared)
      : p_(p),
        shared_(shared),
        mail_(ptx::shared_address(shared.barriers), 1),
        tile_(blockIdx.x >> (p.cluster_size - 1)) {}

  // One thread calls this before a barrier of the cluster.
  DEVICE void initialize() const { mail_.initialize(1); }

  DEVICE bool done() const { return tile_ >= p_.tiles; }

  DEVICE TileCoord tile_coord(int tokens) const {
    const unsigned matrix = unsigned(tile_) / (p_.groups * p_.down);
    const int* sorted = p_.sorted(matrix);
    const unsigned longest = *sorted;
    unsigned index = tile_ - matrix * p_.groups * p_.down, skipped = 0, top = 0, height = p_.down;
    if (index >= longest * p_.down) {
      index -= longest * p_.down, skipped = longest;
      top = index / ((p_.groups - longest) * p_.band) * p_.band;
      index -= top * (p_.groups - longest), height = min(p_.band, p_.down - int(top));
    }
    return {int(matrix), int((top + index % height) * p_.cluster_size + second()) * tokens,
            sorted[1 + skipped + index / height] * kGroupFeatures};
  }

  // Starts to draw the next tile. Called shortly before advance, it hides the latency and spoils no balance.
  DEVICE void request() {
    if (threadIdx.x % 128 == 0 && !second()) ticket_ = atomicAdd(p_.taken, 1);
  }

  // `barrier` is the warpgroup's own.
  DEVICE void advance(int barrier) {
    int& drawn = shared_.drawn[mail_.phase()];
    if (threadIdx.x % 128 == 0) drawn = second() ? receive() : draw();
    if (threadIdx.x % 128 == 0 && second()) ptx::barrier_arrive_in(mail_.empty(0), 0);
    ptx::named_sync(barrier, 128);
    tile_ = __shfl_sync(~0u, drawn, 0);
    mail_.advance();
  }

 private:
  DEVICE bool second() const { return blockIdx.x & (p_.cluster_size - 1); }

  DEVICE int draw() const {
    const int tile = (gridDim.x >> (p_.cluster_size - 1)) + ticket_;
    if (p_.cluster_size == 2) {
      mail_.wait_until_empty();
      ptx::send(ptx::shared_address(&shared_.letter), tile, mail_.full(0), /*rank=*/1);
    }
    return tile;
  }

  DEVICE int receive() const {
    ptx::barrier_expect(mail_.full(0), 4);
    mail_.wait_until_full();
    return shared_.letter;
  }

  const QueuedMatmul& p_;
  Shared& shared_;
  PipelineState mail_;
  int tile_, ticket_ = 0;
};

}  // namespace jaxsparse::block
