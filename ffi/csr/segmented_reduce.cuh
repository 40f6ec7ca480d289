// A segmented reduction in shared memory, for kernels with one number for each entry of a merge-path tile,
// and one for each row. Threads work in groups of one.
#pragma once

#include "csr/merge_path.cuh"

namespace jaxsparse::csr {

template <typename S>
class SegmentedReduce {
 public:
  const uint32_t first_entry;
  const int entries, rows;           // that end in the tile
  S *const of_entry, *const of_row;  // of_row[rows] belongs to the row that is left open

  static int shared_bytes(int length) { return MergePathTile::kBytes + (length + 1 + kWarps) * sizeof(S); }

  DEVICE SegmentedReduce(const MergePathTile& path_tile, int items_per_thread)
      : first_entry(path_tile.first_step - path_tile.first_row),
        entries(path_tile.length - path_tile.rows_ended()),
        rows(path_tile.rows_ended()),
        of_entry(MergePathTile::memory<S>()),
        of_row(of_entry + entries),
        nse_(path_tile.rows.nse),
        items_per_thread_(items_per_thread),
        own_row_(path_tile.step(threadIdx.x * items_per_thread).row),
        ends_(path_tile.ends_from(threadIdx.x * items_per_thread)) {}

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

  // Calls fn(entry's number, row's number), with references, on this thread's items.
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
    const bool ended = ends_ & ((1u << items_per_thread_) - 1);
    const S carried =
        MergePathTile::carry(tail, ended, 1, none, op, reinterpret_cast<Vector<S, 1>*>(of_row + rows + 1))
            .at[0];
    if (ended) of_row[own_row_] = op(carried, of_row[own_row_]);
    if (threadIdx.x == kThreads - 1) of_row[rows] = tail.at[0];
    __syncthreads();
  }

 private:
  template <typename AtEntry, typename AtEnd>
  DEVICE void walk(AtEntry at_entry, AtEnd at_end) const {
    S *entry = of_entry + (threadIdx.x * items_per_thread_ - own_row_), *row = of_row + own_row_;
#pragma unroll 4
    for (int j = 0; j < items_per_thread_; ++j) ends_ >> j & 1 ? at_end(*row++) : at_entry(*entry++, *row);
  }

  const uint32_t nse_;
  const int items_per_thread_, own_row_;
  const uint32_t ends_;
};

}  // namespace jaxsparse::csr
