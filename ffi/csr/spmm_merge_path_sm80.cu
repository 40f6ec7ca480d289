// SpMM and SpMV by merge-path, gathering rows of x. A panel of tokens at a time passes through all tiles, so
// that its part of x stays in L2.
#include "csr/segmented_reduce.cuh"
#include "csr/spmm.cuh"

namespace jaxsparse::csr {
namespace {

template <typename T>
struct Product : Planned<Spmm> {
  Partials<AccType<T>> partials;

  DEVICE const T* values_of(Task task) const {
    return static_cast<const T*>(values) + values_offset(task.matrix);
  }

  DEVICE const T* x_of(Task task) const {
    return static_cast<const T*>(x) + int64_t{task.matrix} * first.columns * m;
  }

  DEVICE int64_t y_offset(Task task, int row) const { return (int64_t{task.matrix} * first.rows + row) * m; }

  template <typename Slice, typename E>
  DEVICE auto slice(E* array, Task task) const {
    return Slice::in(array, m, lanes, task.part);
  }

  // The result's rows from `row` on.
  template <typename Slice, typename Y>
  DEVICE auto y(Task task, int row) const {
    return slice<Slice>(static_cast<Y*>(result) + y_offset(task, row), task);
  }

  DEVICE void note_carry_out(Task task, const MergePathTile& path_tile) const {
    if (threadIdx.x > 0 || task.part > 0) return;
    CarryOut carry_out = {-1, task.path_tile};
    if (path_tile.rows_ended())
      carry_out = {path_tile.first_row,
                   least<int>(path_tile.rows.first_step(path_tile.first_row) / length, task.path_tile)};
    partials.carry_outs[number(task)] = carry_out;
  }
};

// A step as its group reads it.
template <typename S>
struct alignas(2 * sizeof(S)) Term {
  static constexpr int kEnd = -1, kNothing = -2;

  int column;  // or one of those
  S value;
};

// In 16 bits the rate of instructions is a limit, so a product with no ReLU is compiled without it.
template <typename T, typename Y, typename Slice, bool Relu>
__global__ void __launch_bounds__(kThreads, 4) csr_spmm(const Product<T> p) {
  using S = AccType<T>;
  using Acc = Vector<S, Slice::kCount>;
  constexpr int kBatch = 4;
  wait_for_prior_kernel(/*first=*/true);
  const Task task = p.task(blockIdx.x);
  const MergePathTile path_tile(p.pattern(task.matrix), task.path_tile, p.length);
  Term<S>* const terms = MergePathTile::memory<Term<S>>();
  const T* const values = p.values_of(task);
  const auto read = [&](int entry, Step) {  // as streams, which leaves more of L2 to x
    return Term<S>{path_tile.rows.clamped(__ldcs(path_tile.rows.indices + entry)), S(__ldcs(values + entry))};
  };
  path_tile.stage<4>(read, [&](int i, Step step, Term<S> term) {
    terms[i] = step.live ? term : Term<S>{step.ends ? term.kEnd : term.kNothing, 0};
  });
  __syncthreads();

  const auto x = p.template slice<Slice>(p.x_of(task), task);
  const auto y = p.template y<Slice, Y>(task, path_tile.first_row);
  const int first = threadIdx.x / p.lanes * p.items_per_thread, own_row = path_tile.step(first).row;
  int row = own_row;
  Acc acc = {}, head = {};
#pragma unroll 1
  for (int done = 0; done < p.items_per_thread; done += kBatch) {
    Term<S> batch[kBatch];
    Vector<T, Slice::kCount> gathered[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j)
      batch[j] = done + j < p.items_per_thread ? terms[first + done + j] : Term<S>{Term<S>::kNothing, 0};
#pragma unroll
    for (int j = 0; j < kBatch; ++j) gathered[j] = x.load(batch[j].column);
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
#pragma unroll
      for (int i = 0; i < Slice::kCount; ++i) acc.at[i] += batch[j].value * widened(gathered[j], i);
      if (batch[j].column != Term<S>::kEnd) continue;
      row == own_row ? void(head = acc) : y.store(row, finished<Y>(Relu, acc));
      ++row, acc = {};
    }
  }

  const Acc carried = MergePathTile::carry(acc, row > own_row, p.lanes, S(0), Add(),
                                           reinterpret_cast<Acc*>(terms + round_up(p.length, 2)));
#pragma unroll
  for (int i = 0; i < Slice::kCount; ++i) head.at[i] += carried.at[i];
  const auto partials = p.template slice<Slice>(p.partials.head(p.number(task)), task);
  if (row > own_row) own_row ? y.store(own_row, finished<Y>(Relu, head)) : partials.store(0, head);
  if (threadIdx.x < p.lanes && !path_tile.rows_ended())
    partials.store(0, head);  // the fixup loads it regardless
  if (threadIdx.x >= kThreads - p.lanes) partials.store(1, acc);
  p.note_carry_out(task, path_tile);
}

// In SpMV, neighbouring threads gather for neighbouring entries, whose columns are often close.
template <typename T>
__global__ void __launch_bounds__(kThreads, 6) csr_spmv(const Product<T> p) {
  using S = AccType<T>;
  wait_for_prior_kernel(/*first=*/true);
  const Task task = p.task(blockIdx.x);
  const MergePathTile path_tile(p.pattern(task.matrix), task.path_tile, p.length);
  const SegmentedReduce<S> numbers(path_tile, p.items_per_thread);
  const T *const values = p.values_of(task), *const x = p.x_of(task);
  numbers.fill([&](int entry) { return S(values[entry]) * S(x[path_tile.rows.column(entry)]); });
  p.note_carry_out(task, path_tile);
  numbers.reduce(S(0), Add());
  const int64_t y = p.y_offset(task, path_tile.first_row);
  for (int row = 1 + threadIdx.x; row < numbers.rows; row += kThreads)
    put<T>(p, y + row, activated(p.relu, numbers.of_row[row]));
  if (threadIdx.x < 2)
    p.partials.head(p.number(task))[threadIdx.x] = numbers.of_row[threadIdx.x * numbers.rows];
}

// The fixup: a warp for each task finishes the first row that ends in its tile.
template <typename T, typename Y, typename Slice>
__global__ void __launch_bounds__(kThreads) csr_spmm_fixup(const Product<T> p) {
  using Acc = Vector<AccType<T>, Slice::kCount>;
  constexpr int kBatch = least<int>(16, 128 / sizeof(Acc));
  const int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (index >= p.tasks) return;
  const Task task = p.task(index);
  const int group = threadIdx.x % 32 / p.lanes, groups = 32 / p.lanes;
  const int64_t number = p.number(task);
  const bool broken = p.pattern(task.matrix).broken();
  wait_for_prior_kernel(/*first=*/false);
  if (broken) {
    const int64_t tasks = int64_t{p.parts.value} * p.path_tiles.value;
    return fill_nan(p, p.y_offset(task, 0), int64_t{p.first.rows} * p.m,
                    (index - task.matrix * tasks) * 32 + threadIdx.x % 32, 32 * tasks);
  }
  // Most split rows began in the tile before, so that tile's part is loaded without waiting to hear so.
  const auto partials = p.template slice<Slice>(p.partials.head(number - task.path_tile), task);
  Acc acc = partials.load(group == 0 ? 2 * task.path_tile : -1);
  const Acc previous = partials.load(group == 0 ? 2 * task.path_tile - 1 : -1);
  const CarryOut carry_out = p.partials.carry_outs[number];
#pragma unroll
  for (int i = 0; i < Slice::kCount; ++i)
    acc.at[i] += carry_out.first_path_tile < task.path_tile ? previous.at[i] : 0;
#pragma unroll 1
  for (int path_tile = carry_out.first_path_tile + group; path_tile < task.path_tile - 1;
       path_tile += kBatch * groups) {
    Acc more[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j)
      more[j] =
          partials.load(path_tile + j * groups < task.path_tile - 1 ? 2 * (path_tile + j * groups) + 1 : -1);
#pragma unroll
    for (int j = 0; j < kBatch * Slice::kCount; ++j)
      acc.at[j % Slice::kCount] += more[j / Slice::kCount].at[j % Slice::kCount];
  }
  for (int distance = p.lanes; distance < 32; distance *= 2) {
#pragma unroll
    for (int i = 0; i < Slice::kCount; ++i) acc.at[i] += __shfl_xor_sync(~0u, acc.at[i], distance);
  }
  if (group == 0 && carry_out.row >= 0)
    p.template y<Slice, Y>(task, carry_out.row).store(0, finished<Y>(p.relu, acc));
}

template <typename T, typename Y, typename Slice>
cudaError_t run(void (*kernel)(Product<T>), int shared, const Spmm& job, Plan plan, const Device& device,
                void* scratch, cudaStream_t stream) {
  const Product<T> p = {{job, plan, Slice::panels(job.m, plan.lanes)}, {job, plan.path_tile(), scratch}};
  JAXSPARSE_TRY(launch(kernel, early(device, {stream, p.tasks, kThreads, shared}), p));
  return launch(csr_spmm_fixup<T, Y, Slice>, early(device, {stream, ceil_div(p.tasks, kWarps), kThreads}), p);
}

}  // namespace

cudaError_t spmm(const Spmm& p, Plan plan, const Device& device, void* scratch, cudaStream_t stream) {
  if (plan.subwarp) return spmm_subwarp(p, plan, device, stream);
  return with_spmm(p, [&](auto type, auto result_type, auto slice) {
    using T = decltype(type);
    using Y = decltype(result_type);
    using Chosen = decltype(slice);
    if constexpr (Chosen::kCount == 1) {
      return run<T, Y, Chosen>(csr_spmv<T>, SegmentedReduce<AccType<T>>::shared_bytes(plan.path_tile()), p,
                               plan, device, scratch, stream);
    } else {
      const int shared = MergePathTile::kBytes + round_up(plan.path_tile(), 2) * sizeof(Term<AccType<T>>) +
                         kWarps * plan.lanes * Chosen::kCount * sizeof(AccType<T>);
      const auto kernel = p.relu ? csr_spmm<T, Y, Chosen, true> : csr_spmm<T, Y, Chosen, false>;
      return run<T, Y, Chosen>(kernel, shared, p, plan, device, scratch, stream);
    }
  });
}

}  // namespace jaxsparse::csr
