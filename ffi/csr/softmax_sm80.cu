// The softmax of CSR rows, and their totals. Each merge-path tile treats its splits as whole rows, and a
// fixup then rewrites the rows that lie in several tiles.
#include <limits>

#include "csr/segmented_reduce.cuh"

namespace jaxsparse::csr {
namespace {

constexpr int kFixupThreads = 128;  // threads for each split

struct Rowwise : Planned<Softmax> {
  void* splits;
};

// A finite floor for maxima, so that -inf gives exp(-inf) and not NaN.
template <typename S>
constexpr S kLowest = std::numeric_limits<S>::lowest();

DEVICE float exponential(float x) { return expf(x); }
DEVICE double exponential(double x) { return exp(x); }

// It may drop a NaN, which reaches the total all the same.
struct Larger {
  template <typename S>
  DEVICE S operator()(S a, S b) const {
    return a < b ? b : a;
  }
};

// A total is zero, NaN, or from 1 to 2^31, where the fast division is good to two units in the last place.
DEVICE float share(float weight, float total) { return total == 0 ? 0 : __fdividef(weight, total); }
DEVICE double share(double weight, double total) { return total == 0 ? 0 : weight / total; }

template <typename T>
__global__ void __launch_bounds__(kThreads) csr_softmax(const Rowwise p) {
  using S = AccType<T>;
  wait_for_prior_kernel(/*first=*/true);
  const Task task = p.task(blockIdx.x);
  const MergePathTile path_tile(p.pattern(task.matrix), task.path_tile, p.length);
  const int64_t offset = int64_t{task.matrix} * p.first.nse;
  const T* const values = static_cast<const T*>(p.values) + offset;
  const SegmentedReduce<S> numbers(path_tile, p.items_per_thread);
  numbers.fill([&](int entry) { return S(values[entry]); });

  const int own_row = threadIdx.x == 1 ? numbers.rows : 0;  // of the split that threads 0 and 1 leave
  Split<S> split = {0, 0, path_tile.first_row + own_row};
  if (!p.totals) {
    numbers.reduce(kLowest<S>, Larger());
    split.largest = numbers.of_row[own_row];
    numbers.update([](S& value, S largest) { value = exponential(value - largest); });
  }
  numbers.reduce(S(0), Add());
  split.total = numbers.of_row[own_row];
  if (p.totals) {
    numbers.update([](S& value, S total) { value = total; });
  } else {
    numbers.update([](S& weight, S total) { weight = share(weight, total); });
  }
  const uint32_t live = path_tile.rows.start(p.first.rows);
  for (int i = threadIdx.x; i < numbers.entries; i += kThreads) {
    const uint32_t entry = numbers.first_entry + i;
    if (entry < p.first.nse) put<T>(p, offset + entry, entry < live ? numbers.of_entry[i] : 0);
  }
  if (split.row >= p.first.rows || (threadIdx.x == 0 && !path_tile.rows_ended())) split.row = -1;
  if (threadIdx.x < 2) static_cast<Split<S>*>(p.splits)[2 * p.number(task) + threadIdx.x] = split;
}

// Each warp finds the whole row's numbers for itself.
template <typename T>
__global__ void __launch_bounds__(kFixupThreads, 1) csr_softmax_fixup(const Rowwise p) {
  using S = AccType<T>;
  const Task task = p.task(blockIdx.x / 2);
  const Split<S>* const splits = static_cast<Split<S>*>(p.splits) + 2 * p.number({task.matrix, 0, 0});
  const bool broken = p.pattern(task.matrix).broken();
  wait_for_prior_kernel(/*first=*/false);
  if (broken) {
    return fill_nan(p, int64_t{task.matrix} * p.first.nse, p.first.nse,
                    (int64_t{2} * task.path_tile + blockIdx.x % 2) * kFixupThreads + threadIdx.x,
                    int64_t{2} * kFixupThreads * p.path_tiles.value);
  }
  const int row = splits[2 * int64_t{task.path_tile} + blockIdx.x % 2].row;
  if (row < 0) return;
  const Placing at(p.pattern(task.matrix), row, task.path_tile, p.length);
  if (at.first_path_tile >= at.last_path_tile) return;
  const auto over_splits = [&](S result, auto op, auto number) {
#pragma unroll 4
    for (int path_tile = at.first_path_tile + threadIdx.x % 32; path_tile <= at.last_path_tile;
         path_tile += 32)
      result = op(result, number(splits[at.split(path_tile)]));
    for (int distance = 1; distance < 32; distance *= 2)
      result = op(result, __shfl_xor_sync(~0u, result, distance));
    return result;
  };
  const S largest = over_splits(kLowest<S>, Larger(), [](const Split<S>& split) { return split.largest; });
  const S total = over_splits(
      S(0), Add(), [&](const Split<S>& split) { return split.total * exponential(split.largest - largest); });
  const int64_t offset = int64_t{task.matrix} * p.first.nse;
  const T* const values = static_cast<const T*>(p.values) + offset;
#pragma unroll 1
  for (int first = at.begin + threadIdx.x; first < at.end; first += 4 * kFixupThreads) {
    S loaded[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) loaded[j] = S(values[min(first + j * kFixupThreads, at.end - 1)]);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (first + j * kFixupThreads < at.end)
        put<T>(p, offset + first + j * kFixupThreads,
               p.totals ? total : share(exponential(loaded[j] - largest), total));
    }
  }
}

}  // namespace

cudaError_t softmax(const Softmax& job, Plan plan, const Device& device, void* scratch, cudaStream_t stream) {
  return with_float(job.dtype, [&](auto type) {
    using T = decltype(type);
    const Rowwise p = {{job, plan, 1}, scratch};
    JAXSPARSE_TRY(launch(
        csr_softmax<T>,
        early(device, {stream, p.tasks, kThreads, SegmentedReduce<AccType<T>>::shared_bytes(p.length)}), p));
    return launch(csr_softmax_fixup<T>, early(device, {stream, 2 * p.tasks, kFixupThreads}), p);
  });
}

}  // namespace jaxsparse::csr
