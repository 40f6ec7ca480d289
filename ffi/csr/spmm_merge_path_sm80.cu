// SpMM and SpMV by merge-path.
#include "csr/reduce_rows.cuh"
#include "csr/segmented_reduce.cuh"

namespace jaxsparse::csr {
namespace {

// In SpMV, neighbouring threads gather for neighbouring entries, whose columns are often close.
template <typename T>
__global__ void __launch_bounds__(kThreads, 6) csr_spmv(const Product<AccType<T>> p) {
  using S = AccType<T>;
  wait_for_prior_kernel(/*first=*/true);
  const Task task = p.task(blockIdx.x);
  const MergePathTile path_tile(p.pattern(task.matrix), task.path_tile, p.length);
  const SegmentedReduce<S> numbers(path_tile, p.items_per_thread);
  const T *const values = p.template values_of<T>(task), *const x =
                                                             static_cast<const T*>(p.x) + p.x_offset(task);
  numbers.fill([&](int entry) { return S(values[entry]) * S(x[path_tile.rows.column(entry)]); });
  p.note_carry_out(task, path_tile);
  numbers.reduce(S(0), Add());
  const int64_t y = p.y_offset(task, path_tile.first_row);
  for (int row = 1 + threadIdx.x; row < numbers.rows; row += kThreads)
    put<T>(p, y + row, activated(p.relu, numbers.of_row[row]));
  if (threadIdx.x < 2)
    p.partials.head(p.number(task))[threadIdx.x] = numbers.of_row[threadIdx.x * numbers.rows];
}

}  // namespace

cudaError_t spmm(const Spmm& p, Plan plan, const Device& device, void* scratch, cudaStream_t stream) {
  if (p.reduce != Reduce::kSum) return spmm_extremes(p, plan, device, scratch, stream);
  if (plan.subwarp) return spmm_subwarp(p, plan, device, stream);
  return with_spmm(p, [&](auto type, auto result_type, auto slice) {
    using T = decltype(type);
    using Chosen = Sum<T, decltype(result_type), decltype(slice)>;
    if constexpr (Chosen::Slice::kCount == 1) {
      return reduce_rows<Chosen>(csr_spmv<T>, SegmentedReduce<AccType<T>>::shared_bytes(plan.path_tile()), p,
                                 plan, device, scratch, stream);
    } else {
      return reduce_rows<Chosen>(p.relu ? csr_reduce_rows<Chosen, true> : csr_reduce_rows<Chosen, false>,
                                 shared_bytes<Chosen>(plan), p, plan, device, scratch, stream);
    }
  });
}

}  // namespace jaxsparse::csr
