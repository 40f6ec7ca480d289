// A CPU task's merge-path tile, and its view of a dense operand.
#pragma once

#include "common/simd_inputs.h"
#include "csr/cpu_kernels.h"

namespace jaxsparse::csr {
namespace {

// Holds a tile's entries, and leaves space for a vector that starts at the last.
template <typename E>
struct alignas(64) PathTileBuffer {
  E at[kCpuPathTile + 32];
};

struct MergePathTile {
  const Rows rows;
  int first_row, open_row;  // those from the first to before the open one end in the tile
  int first_entry, entries;

  MergePathTile(const Rows& pattern, int path_tile) : rows(pattern) {
    const int64_t from = int64_t{path_tile} * kCpuPathTile, to = from + kCpuPathTile;
    first_row = rows_ended_before(from, 0, rows.rows);
    open_row = rows_ended_before(to, first_row, least(rows.rows, first_row + kCpuPathTile));
    first_entry = least<int64_t>(from - first_row, rows.nse);
    entries = least<int64_t>(to - open_row, rows.nse) - first_entry;
  }

  // Calls fn(row, begin, end) on each row's part of the tile, counting from the tile's first entry. The open
  // row comes last.
  template <typename Fn>
  HOST_DEVICE void for_each_row(Fn fn) const {
    for (int row = first_row, begin = 0; row <= open_row; ++row) {
      const int stated = row < open_row ? int(rows.start(row + 1)) - first_entry : entries;
      const int end = stated < begin ? begin : least(stated, entries);
      fn(row, begin, end);
      begin = end;
    }
  }

  // What follows the last entry repeats a column, so kernels may look ahead.
  void load_columns(PathTileBuffer<int32_t>& columns) const {
    const int32_t* const from = rows.indices + first_entry;
    const int64_t count = entries;
    const uint32_t last = rows.columns - 1;
    for (int64_t i = 0; i < count; ++i) columns.at[i] = least<uint32_t>(from[i], last);
    for (int i = 0; i < 32; ++i) columns.at[count + i] = 0;
  }

  // `offset` is that of the matrix in values. Each vector goes through fn(vector, its place, the entries
  // left).
  template <typename Real, typename Fn>
  void load_values(PathTileBuffer<Real>& to, const void* values, DType dtype, int64_t offset, Fn fn) const {
    with_type<Real>(dtype, [&](auto type) {
      const auto* from = static_cast<const decltype(type)*>(values) + offset + first_entry;
      for (int64_t i = 0, count = entries; i < count; i += kLanes<Real>)
        *reinterpret_cast<Simd<Real>*>(to.at + i) = fn(load<Real>(from + i, count - i), i, count - i);
    });
  }

  template <typename Real>
  void load_values(PathTileBuffer<Real>& to, const void* values, DType dtype, int64_t offset) const {
    load_values(to, values, dtype, offset, [](Simd<Real> vector, int64_t, int64_t) { return vector; });
  }

 private:
  int rows_ended_before(int64_t step, int low, int high) const {
    while (low < high) {
      const int middle = low + (high - low) / 2;
      rows.last_step(middle) < step ? low = middle + 1 : high = middle;
    }
    return low;
  }
};

// Folds one row's part of a PathTileBuffer. It reads whole vectors, so a short row takes no branch on its
// length.
template <typename Real, typename Op>
HOST_DEVICE Real reduce(const Real* numbers, int64_t begin, int64_t end, Real none, Op op) {
  const Simd<Real> nones = none - Simd<Real>{};
  Simd<Real> result = nones;
  for (; end - begin > kLanes<Real>; begin += kLanes<Real>) result = op(result, widen(numbers + begin));
  return fold<Real>(op(result, keep_first<Real>(widen(numbers + begin), end - begin, nones)), op);
}

template <typename Real>
HOST_DEVICE Real total(const Real* numbers, int begin, int end) {
  return reduce<Real>(numbers, begin, end, 0, [](auto a, auto b) { return a + b; });
}

// Calls fn with a value of the type that floats of this dtype are summed in.
template <typename Fn>
void with_real(DType dtype, Fn fn) {
  dtype == DType::kF64 ? fn(double{}) : fn(float{});
}

// Calls fn with a value of the type that the elements of a dense operand of this dtype have.
template <typename Real, typename Fn>
HOST_DEVICE void with_element(DType dtype, Fn fn) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::kBF16) return fn(bf16{});
    if (dtype == DType::kF16) return fn(f16{});
  }
  fn(Real{});
}

// One panel of one matrix.
template <typename Real, typename E>
struct Panel {
  const E *first, *end;  // the second is the end of the whole operand
  int64_t pitch;

  HOST_DEVICE const E* row(int64_t i) const { return first + i * pitch; }

  // Vector v of the Vectors that a row fills. The last may run on into the next row, but not past the end.
  template <int Vectors>
  HOST_DEVICE Simd<Real> vector(const E* row, int v) const {
    const E* const from = row + v * kLanes<Real>;
    return v + 1 < Vectors ? widen(from) : load<Real>(from, end - from);
  }
};

// A dense operand[matrices, rows, m], laid out as CpuPanels says.
template <typename Real>
class Panels : public CpuPanels {
 public:
  DType dtype;  // of the elements that kernels read

  Panels(const CpuPanels& plan, const Dense& x, void* scratch, Workers& workers) : CpuPanels(plan) {
    if (in_place) {
      data_ = x.data, dtype = x.dtype;
      pitch_ = x.tokens, panel_ = tokens, matrix_ = pitch_ * x.features;
    } else {
      Real* const copy = aligned<Real>(scratch);
      const int rows = round_up(x.features, 16);
      data_ = copy, dtype = acc_dtype(x.dtype);
      pitch_ = tokens, panel_ = pitch_ * rows, matrix_ = panel_ * count();
      tokens == 1 ? copy_rows(copy, rows, x, workers) : copy_panels(copy, rows, tokens, x, workers);
    }
    size_ = matrix_ * x.matrices;
  }

  template <typename E = Real>
  Panel<Real, E> of(int matrix, int panel) const {
    const E* const data = static_cast<const E*>(data_);
    return {data + matrix * matrix_ + panel * panel_, data + size_, pitch_};
  }

 private:
  const void* data_;
  int64_t pitch_, panel_, matrix_, size_;
};

// Asks for a row of a panel that lies outside the caches.
template <typename Real, int Vectors, typename E>
HOST_DEVICE void prefetch_row(const E* row) {
  for (int i = 0; i < Vectors * kLanes<Real>; i += 64 / sizeof(E)) __builtin_prefetch(row + i);
}

constexpr int kAhead = 12;  // entries

// Calls fn with the vectors that a row of a panel fills, as a constant.
template <typename Real, typename Fn>
HOST_DEVICE void with_vectors(int tokens, Fn fn) {
  with_count<256 / kVectorBytes>(ceil_div(tokens, kLanes<Real>), fn);
}

}  // namespace
}  // namespace jaxsparse::csr
