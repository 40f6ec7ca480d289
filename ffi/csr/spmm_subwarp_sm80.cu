// SpMM and SpMV in one launch, for matrices so small that launches take most of the time. A subwarp takes
// each row, and the whole block then takes any that was too long for its subwarp.
#include "csr/spmm.cuh"

namespace jaxsparse::csr {
namespace {

struct SubwarpSpmm : Spmm, Plan {
  Divisor blocks, parts;  // for one panel of one matrix, and the panels
};

// One panel of one matrix, as a thread sees it.
template <typename T, typename Y, typename Slice>
struct Panel {
  using S = AccType<T>;
  using Acc = Vector<S, Slice::kCount>;
  // In a round each thread reads kEach entries, and its group gathers for all that its lanes have read.
  static constexpr int kLanes = Slice::kCount == 1 ? 1 : kSubwarpLanes, kEach = kLanes == 1 ? 4 : 1;

  // Entries past a row's end have a negative column.
  struct Terms {
    int columns[kEach];
    S values[kEach];
  };

  Rows rows;
  const T* values;
  typename Slice::template In<const T> x;

  DEVICE Terms read(uint32_t first, uint32_t end, int threads) const {
    Terms terms;
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      const uint32_t entry = first + j * threads;
      terms.columns[j] = entry < end ? rows.column(entry) : -1;
      terms.values[j] = entry < end ? S(values[entry]) : 0;
    }
    return terms;
  }

  template <typename Word>
  DEVICE static Word of_lane(Word word, int lane) {
    return kLanes == 1 ? word : __shfl_sync(~0u, word, lane, kLanes);
  }

  // Has a power of two of neighbouring threads add up these entries, as far as the edges of their warps.
  DEVICE Acc add_up(uint32_t begin, uint32_t end, int threads) const {
    Acc acc = {};
    uint32_t first = begin + (threadIdx.x & (threads - 1));
    Terms next = read(first, end, threads);
#pragma unroll 1
    while (__ballot_sync(~0u, first < end)) {
      const Terms terms = next;
      Vector<T, Slice::kCount> gathered[kEach * kLanes];
#pragma unroll
      for (int j = 0; j < kEach * kLanes; ++j)
        gathered[j] = x.load(of_lane(terms.columns[j / kLanes], j % kLanes));
      if (first < end) first += kEach * threads;
      next = read(first, end, threads);
#pragma unroll
      for (int j = 0; j < kEach * kLanes; ++j) {
        const S value = of_lane(terms.values[j / kLanes], j % kLanes);
#pragma unroll
        for (int i = 0; i < Slice::kCount; ++i) acc.at[i] += value * widened(gathered[j], i);
      }
    }
    for (int distance = kLanes; distance < min(threads, 32); distance *= 2) {
#pragma unroll
      for (int i = 0; i < Slice::kCount; ++i) acc.at[i] += __shfl_xor_sync(~0u, acc.at[i], distance);
    }
    return acc;
  }

  struct Shared {
    Acc acc[kWarps][kLanes];
    uint32_t too_long[kWarps];  // a bit for the first thread of each such subwarp
  };

  DEVICE static Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

  // The whole block calls this, and its first group gets the result.
  DEVICE Acc add_together(int row) const {
    Acc acc = add_up(rows.start(row), rows.start(row + 1), kThreads);
    if (threadIdx.x % 32 < kLanes) shared().acc[threadIdx.x / 32][threadIdx.x % 32] = acc;
    __syncthreads();
    if (threadIdx.x < kLanes) {
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) {
        const Acc more = shared().acc[warp][threadIdx.x];
#pragma unroll
        for (int i = 0; i < Slice::kCount; ++i) acc.at[i] += more.at[i];
      }
    }
    __syncthreads();
    return acc;
  }
};

template <typename T, typename Y, typename Slice>
__global__ void __launch_bounds__(kThreads, 4) csr_spmm_subwarp(const SubwarpSpmm p) {
  using Own = Panel<T, Y, Slice>;
  const int block = blockIdx.x % p.blocks, part = blockIdx.x / p.blocks % p.parts;
  const int64_t matrix = blockIdx.x / p.blocks / p.parts;
  const auto slice = [&](auto* array, int rows) {
    return Slice::in(array + matrix * rows * p.m, p.m, Own::kLanes, part);
  };
  const Own panel = {p.pattern(matrix), static_cast<const T*>(p.values) + p.values_offset(matrix),
                     slice(static_cast<const T*>(p.x), p.first.columns)};
  const auto finish = [&](int row, const typename Own::Acc& acc) {
    slice(static_cast<Y*>(p.result), p.first.rows).store(row, finished<Y>(p.relu, acc));
  };
  // Neighbouring rows go to different blocks, since long ones tend to come together.
  const auto row_of = [&](int thread) { return (thread >> (__ffs(p.subwarp) - 1)) * p.blocks.value + block; };
  const int row = row_of(threadIdx.x), member = threadIdx.x & (p.subwarp - 1);
  const bool inside = row < p.first.rows;
  wait_for_prior_kernel(/*first=*/true);

  const uint32_t begin = inside ? panel.rows.start(row) : 0, end = inside ? panel.rows.start(row + 1) : 0;
  if (panel.rows.broken()) {
    const int64_t count = int64_t{p.first.rows} * p.m, blocks = int64_t{p.blocks.value} * p.parts.value;
    return fill_nan(p, matrix * count, count, (blockIdx.x - matrix * blocks) * kThreads + threadIdx.x,
                    blocks * kThreads);
  }
  const bool too_long = end > begin + p.subwarp / Own::kLanes * p.items_per_thread;
  const uint32_t leaders = __ballot_sync(~0u, too_long && member == 0);
  if (threadIdx.x % 32 == 0) Own::shared().too_long[threadIdx.x / 32] = leaders;
  const auto acc = panel.add_up(begin, too_long ? 0 : end, p.subwarp);
  if (inside && !too_long && member < Own::kLanes) finish(row, acc);
  if (!__syncthreads_count(leaders)) return;

  for (int warp = 0; warp < kWarps; ++warp) {
    for (uint32_t left = Own::shared().too_long[warp]; left; left &= left - 1) {
      const int long_row = row_of(32 * warp + __ffs(left) - 1);
      const auto total = panel.add_together(long_row);
      if (threadIdx.x < Own::kLanes) finish(long_row, total);
    }
  }
}

}  // namespace

cudaError_t spmm_subwarp(const Spmm& job, Plan plan, const Device& device, cudaStream_t stream) {
  return with_spmm(job, [&](auto type, auto result_type, auto slice) {
    using T = decltype(type);
    using Y = decltype(result_type);
    using Chosen = decltype(slice);
    const SubwarpSpmm p = {job, plan, Divisor(ceil_div(job.first.rows, kThreads / plan.subwarp)),
                           Divisor(Chosen::panels(job.m, plan.lanes))};
    const int64_t blocks = std::min(double(job.matrices) * p.parts.value * p.blocks.value, 0x1p40);
    const Launch config = {stream, blocks, kThreads, sizeof(typename Panel<T, Y, Chosen>::Shared)};
    return launch(csr_spmm_subwarp<T, Y, Chosen>, early(device, config), p);
  });
}

}  // namespace jaxsparse::csr
