// SDDMM: a dense product sampled at a CSR pattern. A group takes a few neighbouring entries at a time, and
// goes through the panels of its plane. Planes pass through all merge-path tiles in turn, so that their part
// of b stays in L2.
#include "csr/merge_path.cuh"
#include "csr/slice.cuh"

namespace jaxsparse::csr {
namespace {

struct Dots : Planned<Sddmm> {
  int panels, plane_panels;
};

// Both are -1 if the step is no entry of a row.
struct alignas(8) Position {
  int row, column;
};

template <typename T, typename Slice, bool Winners>
__global__ void __launch_bounds__(kThreads, 2) csr_sddmm(const Dots p) {
  constexpr int kBatch = 4;
  const Task task = p.task(blockIdx.x);
  const bool broken = p.pattern(task.matrix).broken();
  const MergePathTile path_tile(p.pattern(task.matrix), task.path_tile, p.length);
  Position* const positions = MergePathTile::memory<Position>();
  const int64_t result = (int64_t{task.matrix} * p.planes + task.part) * p.first.nse;
  if (broken) {
    return fill_nan(p, result, p.first.nse, int64_t{task.path_tile} * kThreads + threadIdx.x,
                    int64_t{p.path_tiles.value} * kThreads);
  }
  path_tile.stage<4>([&](int entry, Step) { return path_tile.rows.column(entry); },
                     [&](int i, Step step, int column) {
                       positions[i] =
                           step.live ? Position{path_tile.first_row + step.row, column} : Position{-1, -1};
                       if (!step.live && !step.ends && step.entry < p.first.nse)
                         put<T>(p, result + step.entry, 0);
                     });
  __syncthreads();

  const int first_panel = task.part * p.plane_panels, panels = min(p.panels - first_panel, p.plane_panels);
  const auto slice = [&](auto* array, int64_t rows) {
    return Slice::in(array + task.matrix * rows * p.m, p.m, p.lanes, first_panel);
  };
  const auto first_a = slice(static_cast<const T*>(p.a), p.first.rows),
             first_b = slice(static_cast<const T*>(p.b), p.first.columns);
  const auto first_winners = slice(Winners ? p.winners : p.first.indptr, Winners * p.first.rows);
  const int own = threadIdx.x / p.lanes * kBatch, round = kThreads / p.lanes * kBatch;
#pragma unroll 1
  for (int first = own; first < p.length + own; first += round) {
    Position at[kBatch];
    AccType<T> acc[kBatch] = {};
#pragma unroll
    for (int j = 0; j < kBatch; ++j) at[j] = first + j < p.length ? positions[first + j] : Position{-1, -1};
    auto a = first_a, b = first_b;
    auto winners = first_winners;
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel, a.next_panel(), b.next_panel(), winners.next_panel()) {
      Vector<T, Slice::kCount> left[kBatch], right[kBatch];
      Vector<int32_t, Slice::kCount> won[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) right[j] = b.load(at[j].column), left[j] = a.load(at[j].row);
#pragma unroll
      for (int j = 0; j < kBatch * Winners; ++j) won[j] = winners.load(at[j].row);
#pragma unroll
      for (int i = 0; i < kBatch * Slice::kCount; ++i) {
        const int j = i / Slice::kCount;
        if (Winners && won[j].at[i % Slice::kCount] != path_tile.first_step + first + j - at[j].row) continue;
        acc[j] += widened(left[j], i % Slice::kCount) * widened(right[j], i % Slice::kCount);
      }
    }
    const auto finish = [&](int j, int row, AccType<T> sum) {
      if (row >= 0) put<T>(p, result + (path_tile.first_step + first + j - row), sum);
    };
    if (p.lanes < kBatch) {
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (p.lanes == 2) acc[j] += __shfl_xor_sync(~0u, acc[j], 1);
        if ((threadIdx.x & (p.lanes - 1)) == 0) finish(j, at[j].row, acc[j]);
      }
      continue;
    }
    // Lanes swap halves, so that lane j is left with entry j after three shuffles in place of eight.
    const auto halve = [](AccType<T> low, AccType<T> high, int bit) {
      return (threadIdx.x & bit ? high : low) + __shfl_xor_sync(~0u, threadIdx.x & bit ? low : high, bit);
    };
    AccType<T> sum = halve(halve(acc[0], acc[1], 1), halve(acc[2], acc[3], 1), 2);
    for (int distance = kBatch; distance < p.lanes; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    const int j = threadIdx.x & (p.lanes - 1);
    if (j < kBatch && first + j < p.length) finish(j, positions[first + j].row, sum);
  }
}

}  // namespace

cudaError_t sddmm(const Sddmm& job, Plan plan, cudaStream_t stream) {
  return with_float(job.dtype, [&](auto type) {
    return with_slice<decltype(type)>(job.m, {job.a, job.b, job.winners}, [&](auto slice) {
      using Chosen = decltype(slice);
      const int panels = Chosen::panels(job.m, plan.lanes);
      const Dots p = {{job, plan, job.planes}, panels, ceil_div(panels, job.planes)};
      return launch(job.winners ? csr_sddmm<decltype(type), Chosen, (sizeof type > 2)>
                                : csr_sddmm<decltype(type), Chosen, false>,
                    {stream, p.tasks, kThreads, MergePathTile::kBytes + p.length * int(sizeof(Position))}, p);
    });
  });
}

}  // namespace jaxsparse::csr
