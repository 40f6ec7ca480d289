// The compressed-row product in one launch, for matrices so small that launches take most of the time. A team
// of threads takes each row, and the whole block then takes any that was too long for its team.
#include "csr/slice.cuh"
#include "csr/span.cuh"

namespace jaxsparse::csr {
namespace {

struct TeamProduct : Matmul, Plan {
  Divisor blocks, parts;  // for one panel of one matrix, and panels
};

// One panel of one matrix, as a thread sees it.
template <typename T, typename Y, typename Slice>
struct Panel {
  using Sums = Vector<Sum<T>, Slice::kCount>;

  Rows rows;
  const T* values;
  typename Slice::template In<const T> x;
  typename Slice::template In<Y> y;
  int lanes;

  // Has a power of two of neighbouring threads add up these entries, as far as the edges of their warps.
  DEVICE Sums add(uint32_t begin, uint32_t end, int threads) const {
    constexpr int kBatch = 4;
    const int groups = threads / lanes;
    Sums sums = {};
#pragma unroll 1
    for (uint32_t first = begin + (threadIdx.x & (threads - 1)) / lanes; first < end;
         first += kBatch * groups) {
      int columns[kBatch];
      Sum<T> factors[kBatch];
      Vector<T, Slice::kCount> gathered[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const uint32_t entry = first + j * groups, inside = min(entry, end - 1);
        const int column = rows.column(inside);
        const Sum<T> value = values[inside];
        columns[j] = entry < end ? column : -1, factors[j] = entry < end ? value : 0;
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) gathered[j] = x.load(columns[j]);
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
#pragma unroll
        for (int i = 0; i < Slice::kCount; ++i) sums.at[i] += factors[j] * widened(gathered[j], i);
      }
    }
    for (int distance = lanes; distance < min(threads, 32); distance *= 2) {
#pragma unroll
      for (int i = 0; i < Slice::kCount; ++i) sums.at[i] += __shfl_xor_sync(~0u, sums.at[i], distance);
    }
    return sums;
  }

  // For the whole block. `room` holds a vector for each lane of one group of each warp.
  DEVICE void finish_together(int row, Sums* room) const {
    Sums sums = add(rows.start(row), rows.start(row + 1), kThreads);
    if (threadIdx.x % 32 < lanes) room[threadIdx.x / 32 * lanes + threadIdx.x % 32] = sums;
    __syncthreads();
    if (threadIdx.x < lanes) {
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) {
        const Sums more = room[warp * lanes + threadIdx.x];
#pragma unroll
        for (int i = 0; i < Slice::kCount; ++i) sums.at[i] += more.at[i];
      }
      y.store(row, rounded<Y>(sums));
    }
    __syncthreads();
  }
};

// Shared memory starts with a bit for each thread that leads a team whose row was too long.
constexpr int kFlagBytes = kThreads / 8;

template <typename T, typename Y, typename Slice>
__global__ void __launch_bounds__(kThreads, 3) csr_matmul_teams(const TeamProduct p) {
  using Own = Panel<T, Y, Slice>;
  const int block = blockIdx.x % p.blocks, part = blockIdx.x / p.blocks % p.parts;
  const int64_t matrix = blockIdx.x / p.blocks / p.parts;
  const Own panel = {
      p.pattern(matrix), static_cast<const T*>(p.values) + p.values_offset(matrix),
      Slice::in(static_cast<const T*>(p.x) + matrix * p.first.columns * p.m, p.m, p.lanes, part),
      Slice::in(static_cast<Y*>(p.result) + matrix * p.first.rows * p.m, p.m, p.lanes, part), p.lanes};
  // Neighbouring rows go to different blocks, since long ones tend to come together.
  const auto row_of = [&](int thread) { return thread / p.team * p.blocks.value + block; };
  const int row = row_of(threadIdx.x), member = threadIdx.x & (p.team - 1);
  const bool inside = row < p.first.rows;
  wait_for_turn(/*first=*/true);

  const uint32_t begin = inside ? panel.rows.start(row) : 0, end = inside ? panel.rows.start(row + 1) : 0;
  const bool too_long = end > begin + p.team / p.lanes * p.run;
  uint32_t* const flags = reinterpret_cast<uint32_t*>(ptx::shared_memory());
  const uint32_t leaders = __ballot_sync(~0u, too_long && member == 0);
  if (threadIdx.x % 32 == 0) flags[threadIdx.x / 32] = leaders;
  const typename Own::Sums sums = panel.add(begin, too_long ? 0 : end, p.team);
  if (inside && !too_long && member < p.lanes) panel.y.store(row, rounded<Y>(sums));
  if (!__syncthreads_count(leaders)) return;

  for (int warp = 0; warp < kWarps; ++warp) {
    for (uint32_t left = flags[warp]; left; left &= left - 1) {
      panel.finish_together(row_of(32 * warp + __ffs(left) - 1),
                            reinterpret_cast<typename Own::Sums*>(ptx::shared_memory() + kFlagBytes));
    }
  }
}

}  // namespace

cudaError_t matmul_teams(const Matmul& job, Plan plan, const Device& device, cudaStream_t stream) {
  return with_float(job.dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = [&](auto slice) {
      using Chosen = decltype(slice);
      const TeamProduct p = {job, plan, Divisor(ceil_div(job.first.rows, kThreads / plan.team)),
                             Divisor(Chosen::panels(job.m, plan.lanes))};
      const int64_t blocks = std::min(double(job.matrices) * p.parts.value * p.blocks.value, 0x1p40);
      const int shared = kFlagBytes + kWarps * plan.lanes * Chosen::kCount * sizeof(Sum<T>);
      return launch(job.result_dtype == job.dtype ? csr_matmul_teams<T, T, Chosen>
                                                  : csr_matmul_teams<T, Sum<T>, Chosen>,
                    early(device, {stream, blocks, kThreads, shared}), p);
    };
    return job.m == 1 ? run(Slice<1, false>()) : with_slice<T>(job.m, job.x, job.result, run);
  });
}

}  // namespace jaxsparse::csr
