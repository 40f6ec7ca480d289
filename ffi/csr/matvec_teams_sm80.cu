// The compressed-row product with one token in one launch, for matrices so small that launches take most of
// the time. A team of threads takes each row, and the whole block then takes any that was too long for its
// team.
#include "csr/span.cuh"

namespace jaxsparse::csr {
namespace {

struct TeamProduct : Matmul, Plan {
  Divisor blocks;  // for one matrix
};

// Has a power of two of neighbouring threads add up these entries, as far as the edges of their warps.
template <typename T>
DEVICE Sum<T> add_up(const Rows& rows, const T* values, const T* x, uint32_t begin, uint32_t end,
                     int threads) {
  using S = Sum<T>;
  constexpr int kBatch = 4;
  S sum = 0;
#pragma unroll 1
  for (uint32_t first = begin + (threadIdx.x & (threads - 1)); first < end; first += kBatch * threads) {
    int columns[kBatch];
    S terms[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const uint32_t entry = min(first + j * threads, end - 1);
      columns[j] = rows.column(entry), terms[j] = values[entry];
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) terms[j] *= S(x[columns[j]]);
#pragma unroll
    for (int j = 0; j < kBatch; ++j) sum += first + j * threads < end ? terms[j] : 0;
  }
  for (int distance = 1; distance < min(threads, 32); distance *= 2)
    sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

template <typename S>
struct Shared {
  uint32_t too_long[kWarps];  // a bit for the first thread of each such team
  S sums[kWarps];
};

template <typename T>
__global__ void __launch_bounds__(kThreads) csr_matvec_teams(const TeamProduct p) {
  auto& shared = *reinterpret_cast<Shared<Sum<T>>*>(ptx::shared_memory());
  const int block = blockIdx.x % p.blocks;
  const int64_t matrix = blockIdx.x / p.blocks, y = matrix * p.first.rows;
  const Rows rows = p.pattern(matrix);
  const T* const values = static_cast<const T*>(p.values) + p.values_offset(matrix);
  const T* const x = static_cast<const T*>(p.x) + matrix * p.first.columns;
  // Neighbouring rows go to different blocks, since long ones tend to come together.
  const auto row_of = [&](int thread) { return thread / p.team * p.blocks.value + block; };
  const int row = row_of(threadIdx.x);
  const bool inside = row < p.first.rows, leads = (threadIdx.x & (p.team - 1)) == 0;
  wait_for_turn(/*first=*/true);

  const uint32_t begin = inside ? rows.start(row) : 0, end = inside ? rows.start(row + 1) : 0;
  const bool too_long = end > begin + p.team * p.run;
  const uint32_t leaders = __ballot_sync(~0u, too_long && leads);
  if (threadIdx.x % 32 == 0) shared.too_long[threadIdx.x / 32] = leaders;
  Sum<T> sum = add_up(rows, values, x, begin, too_long ? 0 : end, p.team);
  if (inside && !too_long && leads) put<T>(p, y + row, sum);
  if (!__syncthreads_count(leaders)) return;

  for (int warp = 0; warp < kWarps; ++warp) {
    for (uint32_t left = shared.too_long[warp]; left; left &= left - 1) {
      const int long_row = row_of(32 * warp + __ffs(left) - 1);
      sum = add_up(rows, values, x, rows.start(long_row), rows.start(long_row + 1), kThreads);
      if (threadIdx.x % 32 == 0) shared.sums[threadIdx.x / 32] = sum;
      __syncthreads();
      if (threadIdx.x == 0) {
#pragma unroll
        for (int i = 1; i < kWarps; ++i) sum += shared.sums[i];
        put<T>(p, y + long_row, sum);
      }
      __syncthreads();
    }
  }
}

}  // namespace

cudaError_t matvec_teams(const Matmul& job, Plan plan, const Device& device, cudaStream_t stream) {
  const TeamProduct p = {job, plan, Divisor(ceil_div(job.first.rows, kThreads / plan.team))};
  return with_float(job.dtype, [&](auto type) {
    using T = decltype(type);
    const Launch config = {stream, int64_t{job.matrices} * p.blocks.value, kThreads, sizeof(Shared<Sum<T>>)};
    return launch(csr_matvec_teams<T>, early(device, config), p);
  });
}

}  // namespace jaxsparse::csr
