// For kernels with one number for each entry of a span, and one for each row, which shared memory holds.
// Threads work in groups of one.
#pragma once

#include "csr/span.cuh"

namespace jaxsparse::csr {

template <typename S>
class Numbers {
 public:
  const uint32_t first_entry;
  const int entries, rows;           // that end in the span
  S *const of_entry, *const of_row;  // of_row[rows] belongs to the row that is left open

  static int shared_bytes(int length) { return Span::kBytes + (length + 1 + kWarps) * sizeof(S); }

  DEVICE Numbers(const Span& span, int run)
      : first_entry(span.first_step - span.first_row),
        entries(span.length - span.rows_ended()),
        rows(span.rows_ended()),
        of_entry(Span::memory<S>()),
        of_row(of_entry + entries),
        nse_(span.rows.nse),
        run_(run),
        own_row_(span.step(threadIdx.x * run).row),
        ends_(span.ends_from(threadIdx.x * run)) {}

  // Gives each entry the number load(entry). Padding is a row of its own, so what it holds stays there.
  template <typename Load>
  DEVICE void fill(Load load) const {
    constexpr int kBatch = 5;
    const uint32_t last = min(first_entry + entries, nse_) - 1;
#pragma unroll 1
    for (int first = threadIdx.x; first < entries; first += kBatch * kThreads) {
      S loaded[kBatch];

#pragma unroll
      for (int j = 0; j < kBatch; ++j) loaded[j] = load(min(first_entry + first + j * kThreads, last));
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (first + j * kThreads < entries) of_entry[first + j * kThreads] = loaded[j];
      }
    }
    __syncthreads();
  }

  // Calls fn(entry's number, row's number), with references, on this thread's run.
  template <typename Fn>
  DEVICE void update(Fn fn) const {
    walk(fn, [](S&) {});
    __syncthreads();
  }

  // Gives each row the result of `op` over its entries.
  template <typename Op>
  DEVICE void reduce(S none, Op op) const {
    Vector<S, 1> tail = {none};
    walk([&](S& number, S&) { tail.at[0] = op(tail.at[0], number); },
         [&](S& result) { result = tail.at[0], tail.at[0] = none; });
    const bool ended = ends_ & ((1u << run_) - 1);
    const S carried =
        Span::carry(tail, ended, 1, none, op, reinterpret_cast<Vector<S, 1>*>(of_row + rows + 1)).at[0];
    if (ended) of_row[own_row_] = op(carried, of_row[own_row_]);
    if (threadIdx.x == kThreads - 1) of_row[rows] = tail.at[0];
    __syncthreads();
  }

 private:
  template <typename AtEntry, typename AtEnd>
  DEVICE void walk(AtEntry at_entry, AtEnd at_end) const {
    S *entry = of_entry + (threadIdx.x * run_ - own_row_), *row = of_row + own_row_;
#pragma unroll 4
    for (int j = 0; j < run_; ++j) ends_ >> j & 1 ? at_end(*row++) : at_entry(*entry++, *row);
  }

  const uint32_t nse_;
  const int run_, own_row_;
  const uint32_t ends_;
};

}  // namespace jaxsparse::csr
