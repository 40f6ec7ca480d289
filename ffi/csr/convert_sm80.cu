// Converts between CSR and a dense matrix, for the products that run on tensor cores.
#include "csr/merge_path.cuh"

namespace jaxsparse::csr {
namespace {

// A block builds a tile in shared memory, so each byte of the result is written once. A tile is some whole
// rows, or a part of one that is too long.
struct Expansion : Conversion {
  int height, width;
  int lanes;  // threads for each row
  Divisor across, down;
};

// The first entry from `low` to `high` whose column is not below `column`.
DEVICE int lower_bound(const Rows& rows, int low, int high, int column) {
  while (low < high) {
    const int middle = low + (high - low) / 2;
    rows.column(middle) < column ? low = middle + 1 : high = middle;
  }
  return low;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) csr_expand(const Expansion p) {
  using Chunk = Vector<uint32_t, 4>;
  constexpr int kBatch = 4, kChunk = 16 / sizeof(T);
  const int index = blockIdx.x, matrix = index / p.across / p.down;
  const int top = index / p.across % p.down * p.height, left = index % p.across * p.width;
  const Rows rows = p.pattern(matrix);
  const int height = min(p.height, rows.rows - top), width = min(p.width, rows.columns - left);
  const T* const values = static_cast<const T*>(p.source) + int64_t{matrix} * rows.nse;
  T* const tile = reinterpret_cast<T*>(ptx::shared_memory());
  const bool broken = rows.broken();
  for (int i = threadIdx.x; i * kChunk < height * width; i += kThreads)
    reinterpret_cast<Chunk*>(tile)[i] = {};
  __syncthreads();
  const int64_t offset = (int64_t{matrix} * rows.rows + top) * rows.columns + left;

  for (int row = threadIdx.x / p.lanes; row < height; row += kThreads / p.lanes) {
    int begin = rows.start(top + row), end = rows.start(top + row + 1);
    if (p.across.value > 1)
      begin = lower_bound(rows, begin, end, left), end = lower_bound(rows, begin, end, left + width);
#pragma unroll 1
    for (int first = begin + threadIdx.x % p.lanes; first < end; first += kBatch * p.lanes) {
      int columns[kBatch], previous[kBatch];
      T loaded[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int entry = min(first + j * p.lanes, end - 1);
        columns[j] = rows.indices[entry], loaded[j] = values[entry];
        previous[j] = entry > begin ? rows.indices[entry - 1] : -1;
      }
      // Repeats of a column are neighbours. The last of them adds up all.
      int next[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j)
        next[j] = first + j * p.lanes + 1 < end ? rows.indices[first + j * p.lanes + 1] : -1;
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        int entry = first + j * p.lanes;
        if (entry >= end || next[j] == columns[j] || uint32_t(columns[j]) - left >= width) continue;
        if (previous[j] == columns[j]) {
          AccType<T> sum = 0;
          for (; entry >= begin && rows.indices[entry] == columns[j]; --entry)
            sum += AccType<T>(values[entry]);
          loaded[j] = T(sum);
        }
        tile[row * width + columns[j] - left] = loaded[j];
      }
    }
  }
  __syncthreads();
  if (broken) return fill_nan(p, offset, height * width, threadIdx.x, kThreads);

  T* const dense = static_cast<T*>(p.result) + offset;
  const int chunks = is_aligned(dense, 16) ? height * width / kChunk : 0;
  for (int i = threadIdx.x; i < chunks; i += kThreads)
    reinterpret_cast<Chunk*>(dense)[i] = reinterpret_cast<Chunk*>(tile)[i];
  for (int i = chunks * kChunk + threadIdx.x; i < height * width; i += kThreads) dense[i] = tile[i];
}

template <typename Bits>
__global__ void __launch_bounds__(kThreads) csr_pick(const Planned<Conversion> p) {
  const Task task = p.task(blockIdx.x);
  const bool broken = p.pattern(task.matrix).broken();
  const MergePathTile path_tile(p.pattern(task.matrix), task.path_tile, p.length);
  const Rows& rows = path_tile.rows;
  if (broken) {
    return fill_nan(p, int64_t{task.matrix} * rows.nse, rows.nse,
                    int64_t{task.path_tile} * kThreads + threadIdx.x, int64_t{p.path_tiles.value} * kThreads);
  }
  const Bits* const dense =
      static_cast<const Bits*>(p.source) + int64_t{task.matrix} * rows.rows * rows.columns;
  Bits* const values = static_cast<Bits*>(p.result) + int64_t{task.matrix} * rows.nse;
  path_tile.stage<4>(
      [&](int entry, Step step) {
        return dense[int64_t{min(path_tile.first_row + step.row, rows.rows - 1)} * rows.columns +
                     rows.column(entry)];
      },
      [&](int, Step step, Bits bits) {
        if (!step.ends && step.entry < rows.nse) values[step.entry] = step.live ? bits : 0;
      });
}

}  // namespace

cudaError_t expand(const Conversion& job, cudaStream_t stream) {
  constexpr int kUsualBytes = 16 << 10, kMostBytes = 32 << 10;
  const int size = size_of(job.dtype), width = std::min(job.first.columns, kMostBytes / size);
  // Small matrices get low tiles, so that there are enough of them.
  const int64_t rows = int64_t{job.matrices} * job.first.rows;
  const int height = std::max<int64_t>(1, std::min<int64_t>(kUsualBytes / size / width, rows / 512));
  int lanes = kThreads;
  while (lanes > 1 && kThreads / lanes < height) lanes /= 2;
  const Expansion p = {job,
                       height,
                       width,
                       lanes,
                       Divisor(ceil_div(job.first.columns, width)),
                       Divisor(ceil_div(job.first.rows, height))};
  const int64_t blocks = int64_t{job.matrices} * p.across.value * p.down.value;
  return with_float(job.dtype, [&](auto type) {
    return launch(csr_expand<decltype(type)>, {stream, blocks, kThreads, round_up(height * width * size, 16)},
                  p);
  });
}

cudaError_t pick(const Conversion& job, cudaStream_t stream) {
  const Planned<Conversion> p(job, {1, 8}, 1);
  return with_bits(size_of(job.dtype), [&](auto bits) {
    return launch(csr_pick<decltype(bits)>, {stream, p.tasks, kThreads, MergePathTile::kBytes}, p);
  });
}

}  // namespace jaxsparse::csr
