// A counting sort of entries by row, which on a CPU is far faster than XLA's sort by comparisons.
#include <algorithm>

#include "csr/cpu_kernels.h"

namespace jaxsparse::csr {

void sort_entries(const int32_t* rows_of, const int32_t* columns_of, int count, int rows, int32_t* order,
                  int32_t* indptr, Workers& workers) {
  const auto row_of = [&](int entry) { return least<uint32_t>(rows_of[entry], rows); };
  std::fill_n(indptr, rows + 1, 0);
  for (int entry = 0; entry < count; ++entry) ++indptr[row_of(entry)];
  for (int row = 0; row < rows; ++row) indptr[row + 1] += indptr[row];
  for (int entry = count - 1; entry >= 0; --entry) order[--indptr[row_of(entry)]] = entry;

  const auto before = [&](int a, int b) { return std::pair(columns_of[a], a) < std::pair(columns_of[b], b); };
  const int64_t tasks = ceil_div(count, kCpuPathTile);
  workers.for_each(tasks, count, [&](int64_t task) {
    const int32_t* start = std::lower_bound(indptr, indptr + rows, task * kCpuPathTile);
    for (; start < indptr + rows && *start < (task + 1) * kCpuPathTile; ++start) {
      int32_t *const first = order + start[0], *const last = order + start[1];
      if (!std::is_sorted(first, last, before)) std::sort(first, last, before);
    }
  });
}

}  // namespace jaxsparse::csr
