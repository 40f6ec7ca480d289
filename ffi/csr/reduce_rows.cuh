// Reduces the rows of x that each row's entries pick, by merge-path. A panel of tokens at a time passes
// through all tiles, so that its part of x stays in L2. A Reduction has these members:
//   Item        what a token of a row comes to. Items add up with +, in any order, and zero bits are none.
//   Term        an entry as its group reads it, with its `column`. Term::none names every member, since nvcc
//   has left
//               those undefined that a list in braces omits.
//   read        makes the term of an entry
//   Source      loads what a term picks, and adds that to a row's items
//   Target      stores a row's items
#pragma once

#include "csr/spmm.cuh"

namespace jaxsparse::csr {

constexpr int kEnd = -1, kNothing = -2;  // the columns of steps that are no entries

template <typename Item>
struct Product : Planned<Spmm> {
  Partials<Item> partials;

  template <typename T>
  DEVICE const T* values_of(Task task) const {
    return static_cast<const T*>(values) + values_offset(task.matrix);
  }

  DEVICE int64_t x_offset(Task task) const { return int64_t{task.matrix} * first.columns * m; }
  DEVICE int64_t y_offset(Task task, int row) const { return (int64_t{task.matrix} * first.rows + row) * m; }

  template <typename Slice, typename E>
  DEVICE auto slice(E* array, Task task) const {
    return Slice::in(array, m, lanes, task.part);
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

template <typename Item, int Count>
DEVICE void add_to(Vector<Item, Count>& acc, const Vector<Item, Count>& more) {
#pragma unroll
  for (int i = 0; i < Count; ++i) acc.at[i] = acc.at[i] + more.at[i];
}

// In 16 bits the rate of instructions is a limit, so a product with no ReLU is compiled without it.
template <typename Reduction, bool Relu = false>
__global__ void __launch_bounds__(kThreads, Reduction::kBlocks)
    csr_reduce_rows(const Product<typename Reduction::Item> p) {
  using Item = typename Reduction::Item;
  using Term = typename Reduction::Term;
  using Slice = typename Reduction::Slice;
  using Acc = Vector<Item, Slice::kCount>;
  constexpr int kBatch = 4;
  wait_for_prior_kernel(/*first=*/true);
  const Task task = p.task(blockIdx.x);
  const MergePathTile path_tile(p.pattern(task.matrix), task.path_tile, p.length);
  Term* const terms = MergePathTile::memory<Term>();
  const auto* const values = p.template values_of<typename Reduction::Value>(task);
  const auto read = [&](int entry, Step) {  // as a stream, which leaves more of L2 to x
    return Reduction::read(p, task, values, entry,
                           path_tile.rows.clamped(__ldcs(path_tile.rows.indices + entry)));
  };
  // With each step looked up again, the assembler has the registers to start all of a batch's loads at once.
  path_tile.stage<4>(read, [&](int i, Step, Term term) {
    const Step step = path_tile.step(i);
    terms[i] = step.live ? term : Term::none(step.ends ? kEnd : kNothing);
  });
  __syncthreads();

  const typename Reduction::Source x(p, task);
  const typename Reduction::Target y(p, task, path_tile.first_row);
  const int first = threadIdx.x / p.lanes * p.items_per_thread, own_row = path_tile.step(first).row;
  int row = own_row;
  Acc acc = {}, head = {};
#pragma unroll 1
  for (int done = 0; done < p.items_per_thread; done += kBatch) {
    Term batch[kBatch];
    decltype(x.load(0)) gathered[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j)
      batch[j] = done + j < p.items_per_thread ? terms[first + done + j] : Term::none(kNothing);
#pragma unroll
    for (int j = 0; j < kBatch; ++j) gathered[j] = x.load(batch[j].column);
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
#pragma unroll
      for (int i = 0; i < Slice::kCount; ++i) x.add(acc.at[i], batch[j], gathered[j], i);
      if (batch[j].column != kEnd) continue;
      row == own_row ? void(head = acc) : y.store(row, acc, Relu);
      ++row, acc = {};
    }
  }

  add_to(head, MergePathTile::carry(acc, row > own_row, p.lanes, Item{}, Add(),
                                    reinterpret_cast<Acc*>(terms + round_up(p.length, 2))));
  const auto partials = p.template slice<Slice>(p.partials.head(p.number(task)), task);
  if (row > own_row) own_row ? y.store(own_row, head, Relu) : partials.store(0, head);
  if (threadIdx.x < p.lanes && !path_tile.rows_ended())
    partials.store(0, head);  // the fixup loads it regardless
  if (threadIdx.x >= kThreads - p.lanes) partials.store(1, acc);
  p.note_carry_out(task, path_tile);
}

// The fixup: a warp for each task finishes the first row that ends in its tile.
template <typename Reduction>
__global__ void __launch_bounds__(kThreads) csr_reduce_rows_fixup(const Product<typename Reduction::Item> p) {
  using Slice = typename Reduction::Slice;
  using Acc = Vector<typename Reduction::Item, Slice::kCount>;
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
  add_to(acc, carry_out.first_path_tile < task.path_tile ? previous : Acc{});
#pragma unroll 1
  for (int path_tile = carry_out.first_path_tile + group; path_tile < task.path_tile - 1;
       path_tile += kBatch * groups) {
    Acc more[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j)
      more[j] =
          partials.load(path_tile + j * groups < task.path_tile - 1 ? 2 * (path_tile + j * groups) + 1 : -1);
#pragma unroll
    for (int j = 0; j < kBatch; ++j) add_to(acc, more[j]);
  }
  for (int distance = p.lanes; distance < 32; distance *= 2)
    add_to(acc, shuffled(acc, [&](uint32_t word) { return __shfl_xor_sync(~0u, word, distance); }));
  if (group == 0 && carry_out.row >= 0)
    typename Reduction::Target(p, task, carry_out.row).store(0, acc, p.relu);
}

template <typename Reduction>
int shared_bytes(Plan plan) {
  return MergePathTile::kBytes + round_up(plan.path_tile(), 2) * sizeof(typename Reduction::Term) +
         kWarps * plan.lanes * Reduction::Slice::kCount * sizeof(typename Reduction::Item);
}

// Launches a first pass, and then the fixup.
template <typename Reduction>
cudaError_t reduce_rows(void (*kernel)(Product<typename Reduction::Item>), int shared, const Spmm& job,
                        Plan plan, const Device& device, void* scratch, cudaStream_t stream) {
  const Product<typename Reduction::Item> p = {{job, plan, Reduction::Slice::panels(job.m, plan.lanes)},
                                               {job, plan.path_tile(), scratch}};
  JAXSPARSE_TRY(launch(kernel, early(device, {stream, p.tasks, kThreads, shared}), p));
  return launch(csr_reduce_rows_fixup<Reduction>,
                early(device, {stream, ceil_div(p.tasks, kWarps), kThreads}), p);
}

// The reduction of SpMM, from operands of type T to a result of type Y.
template <typename T, typename Y, typename Tokens>
struct Sum {
  static constexpr int kBlocks = 4;  // on a multiprocessor
  using Slice = Tokens;
  using Value = T;
  using Item = AccType<T>;

  struct alignas(2 * sizeof(Item)) Term {
    int column;
    Item value;

    DEVICE static Term none(int column) { return {column, 0}; }
  };

  DEVICE static Term read(const Product<Item>& p, Task, const T* values, int entry, int column) {
    return {column, Item(__ldcs(values + entry))};
  }

  struct Source : Slice::template In<const T> {
    template <typename Job>
    DEVICE Source(const Job& p, Task task)
        : Slice::template In<const T>(
              p.template slice<Slice>(static_cast<const T*>(p.x) + p.x_offset(task), task)) {}

    DEVICE static void add(Item& acc, Term term, const Vector<T, Slice::kCount>& x, int i) {
      acc += term.value * widened(x, i);
    }
  };

  struct Target {
    typename Slice::template In<Y> y;

    template <typename Job>
    DEVICE Target(const Job& p, Task task, int first_row)
        : y(p.template slice<Slice>(static_cast<Y*>(p.result) + p.y_offset(task, first_row), task)) {}

    DEVICE void store(int row, const Vector<Item, Slice::kCount>& acc, bool relu) const {
      y.store(row, finished<Y>(relu, acc));
    }
  };
};

}  // namespace jaxsparse::csr
