// The compressed-row product by gathering rows of x. A panel of tokens at a time passes through all spans, so
// that its part of x stays in L2.
#include "csr/numbers.cuh"
#include "csr/product.cuh"

namespace jaxsparse::csr {
namespace {

template <typename T>
struct Product : Planned<Matmul> {
  Partials<Sum<T>> partials;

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

  DEVICE void note_cut(Task task, const Span& span) const {
    if (threadIdx.x > 0 || task.part > 0) return;
    Cut cut = {-1, task.span};
    if (span.rows_ended())
      cut = {span.first_row, least<int>(span.rows.first_step(span.first_row) / length, task.span)};
    partials.cuts[number(task)] = cut;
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
__global__ void __launch_bounds__(kThreads, 4) csr_matmul(const Product<T> p) {
  using S = Sum<T>;
  using Sums = Vector<S, Slice::kCount>;
  constexpr int kBatch = 4;
  wait_for_turn(/*first=*/true);
  const Task task = p.task(blockIdx.x);
  const Span span(p.pattern(task.matrix), task.span, p.length);
  Term<S>* const terms = Span::memory<Term<S>>();
  const T* const values = p.values_of(task);
  const auto read = [&](int entry, Step) {  // as streams, which leaves more of L2 to x
    return Term<S>{span.rows.clamped(__ldcs(span.rows.indices + entry)), S(__ldcs(values + entry))};
  };
  span.stage<4>(read, [&](int i, Step step, Term<S> term) {
    terms[i] = step.live ? term : Term<S>{step.ends ? term.kEnd : term.kNothing, 0};
  });
  __syncthreads();

  const auto x = p.template slice<Slice>(p.x_of(task), task);
  const auto y = p.template y<Slice, Y>(task, span.first_row);
  const int first = threadIdx.x / p.lanes * p.run, own_row = span.step(first).row;
  int row = own_row;
  Sums sums = {}, head = {};
#pragma unroll 1
  for (int done = 0; done < p.run; done += kBatch) {
    Term<S> batch[kBatch];
    Vector<T, Slice::kCount> gathered[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j)
      batch[j] = done + j < p.run ? terms[first + done + j] : Term<S>{Term<S>::kNothing, 0};
#pragma unroll
    for (int j = 0; j < kBatch; ++j) gathered[j] = x.load(batch[j].column);
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
#pragma unroll
      for (int i = 0; i < Slice::kCount; ++i) sums.at[i] += batch[j].value * widened(gathered[j], i);
      if (batch[j].column != Term<S>::kEnd) continue;
      row == own_row ? void(head = sums) : y.store(row, finished<Y>(Relu, sums));
      ++row, sums = {};
    }
  }

  const Sums carried = Span::carry(sums, row > own_row, p.lanes, S(0), Add(),
                                   reinterpret_cast<Sums*>(terms + round_up(p.length, 2)));
#pragma unroll
  for (int i = 0; i < Slice::kCount; ++i) head.at[i] += carried.at[i];
  const auto partials = p.template slice<Slice>(p.partials.head(p.number(task)), task);
  if (row > own_row) own_row ? y.store(own_row, finished<Y>(Relu, head)) : partials.store(0, head);
  if (threadIdx.x < p.lanes && !span.rows_ended()) partials.store(0, head);  // mending loads it regardless
  if (threadIdx.x >= kThreads - p.lanes) partials.store(1, sums);
  p.note_cut(task, span);
}

// With one token, neighbouring threads gather for neighbouring entries, whose columns are often close.
template <typename T>
__global__ void __launch_bounds__(kThreads, 6) csr_matvec(const Product<T> p) {
  using S = Sum<T>;
  wait_for_turn(/*first=*/true);
  const Task task = p.task(blockIdx.x);
  const Span span(p.pattern(task.matrix), task.span, p.length);
  const Numbers<S> numbers(span, p.run);
  const T *const values = p.values_of(task), *const x = p.x_of(task);
  numbers.fill([&](int entry) { return S(values[entry]) * S(x[span.rows.column(entry)]); });
  p.note_cut(task, span);
  numbers.reduce(S(0), Add());
  const int64_t y = p.y_offset(task, span.first_row);
  for (int row = 1 + threadIdx.x; row < numbers.rows; row += kThreads)
    put<T>(p, y + row, activated(p.relu, numbers.of_row[row]));
  if (threadIdx.x < 2)
    p.partials.head(p.number(task))[threadIdx.x] = numbers.of_row[threadIdx.x * numbers.rows];
}

// A warp for each task finishes the first row that ends in its span.
template <typename T, typename Y, typename Slice>
__global__ void __launch_bounds__(kThreads) csr_mend_product(const Product<T> p) {
  using Sums = Vector<Sum<T>, Slice::kCount>;
  constexpr int kBatch = least<int>(16, 128 / sizeof(Sums));
  const int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (index >= p.tasks) return;
  const Task task = p.task(index);
  const int group = threadIdx.x % 32 / p.lanes, groups = 32 / p.lanes;
  const int64_t number = p.number(task);
  wait_for_turn(/*first=*/false);
  // Most rows that are cut began in the span before, so its part is loaded without waiting to hear so.
  const auto partials = p.template slice<Slice>(p.partials.head(number - task.span), task);
  Sums sums = partials.load(group == 0 ? 2 * task.span : -1);
  const Sums previous = partials.load(group == 0 ? 2 * task.span - 1 : -1);
  const Cut cut = p.partials.cuts[number];
#pragma unroll
  for (int i = 0; i < Slice::kCount; ++i) sums.at[i] += cut.first_span < task.span ? previous.at[i] : 0;
#pragma unroll 1
  for (int span = cut.first_span + group; span < task.span - 1; span += kBatch * groups) {
    Sums more[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j)
      more[j] = partials.load(span + j * groups < task.span - 1 ? 2 * (span + j * groups) + 1 : -1);
#pragma unroll
    for (int j = 0; j < kBatch * Slice::kCount; ++j)
      sums.at[j % Slice::kCount] += more[j / Slice::kCount].at[j % Slice::kCount];
  }
  for (int distance = p.lanes; distance < 32; distance *= 2) {
#pragma unroll
    for (int i = 0; i < Slice::kCount; ++i) sums.at[i] += __shfl_xor_sync(~0u, sums.at[i], distance);
  }
  if (group == 0 && cut.row >= 0) p.template y<Slice, Y>(task, cut.row).store(0, finished<Y>(p.relu, sums));
}

template <typename T, typename Y, typename Slice>
cudaError_t run(void (*kernel)(Product<T>), int shared, const Matmul& job, Plan plan, const Device& device,
                void* scratch, cudaStream_t stream) {
  const Product<T> p = {{job, plan, Slice::panels(job.m, plan.lanes)}, {job, plan.span(), scratch}};
  JAXSPARSE_TRY(launch(kernel, early(device, {stream, p.tasks, kThreads, shared}), p));
  return launch(csr_mend_product<T, Y, Slice>, early(device, {stream, ceil_div(p.tasks, kWarps), kThreads}),
                p);
}

}  // namespace

cudaError_t matmul(const Matmul& p, Plan plan, const Device& device, void* scratch, cudaStream_t stream) {
  if (plan.team) return matmul_teams(p, plan, device, stream);
  return with_product(p, [&](auto type, auto result_type, auto slice) {
    using T = decltype(type);
    using Y = decltype(result_type);
    using Chosen = decltype(slice);
    if constexpr (Chosen::kCount == 1) {
      return run<T, Y, Chosen>(csr_matvec<T>, Numbers<Sum<T>>::shared_bytes(plan.span()), p, plan, device,
                               scratch, stream);
    } else {
      const int shared = Span::kBytes + round_up(plan.span(), 2) * sizeof(Term<Sum<T>>) +
                         kWarps * plan.lanes * Chosen::kCount * sizeof(Sum<T>);
      const auto kernel = p.relu ? csr_matmul<T, Y, Chosen, true> : csr_matmul<T, Y, Chosen, false>;
      return run<T, Y, Chosen>(kernel, shared, p, plan, device, scratch, stream);
    }
  });
}

}  // namespace jaxsparse::csr
