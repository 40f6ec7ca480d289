// SDDMM on the CPU, compiled once per instruction set. Each panel of tokens passes through all merge-path
// tiles, and adds to the sums of the panels before it.
#include "common/simd_epilogue.h"
#include "csr/cpu_merge_path.h"

namespace jaxsparse::csr {
namespace {

template <typename Real>
class Dots {
  static constexpr int kWidth = kLanes<Real>;

 public:
  Dots(const Sddmm& p, void* scratch, Workers& workers)
      : p_(p),
        acc_(static_cast<Real*>(scratch)),
        a_(panels(p.a, p.first.rows, 0, workers)),
        b_(panels(p.b, p.first.columns, a_.copy_bytes(p.first.rows), workers)) {}

  void run(Workers& workers) const {
    const int64_t path_tiles = p_.path_tiles(kCpuPathTile);
    const double work = 2.0 * p_.matrices * path_tiles * kCpuPathTile * ceil_div(a_.tokens, kWidth);
    for (int panel = 0; panel < a_.count(); ++panel) {
      with_vectors<Real>(least(a_.tokens, p_.m - panel * a_.tokens), [&](auto vectors) {
        workers.for_each(p_.matrices * path_tiles, work, [&](int64_t task) {
          const int matrix = task / path_tiles, path_tile = task % path_tiles;
          if (a_.dtype == acc_dtype(p_.dtype) && (!a_.in_place || p_.m % kWidth == 0))
            return sample_path_tile<vectors, Real>(matrix, panel, path_tile);
          with_element<Real>(
              a_.dtype, [&](auto type) { sample_path_tile<0, decltype(type)>(matrix, panel, path_tile); });
        });
      });
    }
  }

 private:
  Panels<Real> panels(const void* data, int rows, int64_t skipped, Workers& workers) const {
    char* const copies = reinterpret_cast<char*>(acc_ + int64_t{p_.matrices} * p_.first.nse);
    return {CpuPanels(p_), {{p_.m, rows, true}, data, p_.dtype, p_.matrices}, copies + skipped, workers};
  }

  // The products of two rows of `tokens` elements, where they lie, summed into one vector.
  template <typename E>
  static Simd<Real> multiply_in_place(Panel<Real, E> a, const E* left, Panel<Real, E> b, const E* right,
                                      int tokens) {
    Simd<Real> acc = {};
    for (; tokens >= kWidth; tokens -= kWidth, left += kWidth, right += kWidth)
      acc += widen(left) * widen(right);
    if (tokens == 0) return acc;
    return acc + keep_first<Real>(a.template vector<1>(left, 0), tokens) *
                     keep_first<Real>(b.template vector<1>(right, 0), tokens);
  }

  // Vectors is 0 for rows that are narrow or end inside a vector, which take a loop of any length.
  template <int Vectors, typename E>
  void sample_path_tile(int matrix, int panel, int index) const {
    const MergePathTile path_tile(p_.pattern(matrix), index);
    PathTileBuffer<int32_t> rows, columns;
    path_tile.load_columns(columns);
    int live = 0;
    path_tile.for_each_row([&](int row, int begin, int end) {
      if (row == p_.first.rows) return;
      for (int i = begin; i < end; ++i) rows.at[i] = row;
      live = end;
    });
    for (int i = 0; i < kWidth; ++i) rows.at[live + i] = 0;

    const auto a = a_.template of<E>(matrix, panel), b = b_.template of<E>(matrix, panel);
    const int tokens = least(a_.tokens, p_.m - panel * a_.tokens);
    const int64_t offset = int64_t{matrix} * p_.first.nse + path_tile.first_entry;
    for (int first = 0; first < path_tile.entries; first += kWidth) {
      const int count = path_tile.entries - first;
      Simd<Real> acc = {};
      if (first < live) {
        Square<Real> dots = {};
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) {
          if (!b_.cached)
            prefetch_row<Real, Vectors ? Vectors : 128 / kVectorBytes>(b.row(columns.at[first + i + kAhead]));
          const E *left = a.row(rows.at[first + i]), *right = b.row(columns.at[first + i]);
          if constexpr (Vectors == 0) dots[i] = multiply_in_place(a, left, b, right, tokens);
          for (int v = 0; v < Vectors; ++v) dots[i] += widen(left + v * kWidth) * widen(right + v * kWidth);
        }
        acc = keep_first<Real>(sum_each<Real>(dots), live - first);
        if (panel > 0) acc += load<Real>(acc_ + offset + first, count);
      }
      panel + 1 < a_.count() ? store<Real>(acc_, acc_dtype(p_.dtype), offset + first, 1, count, acc)
                             : store<Real>(p_.result, p_.result_dtype, offset + first, 1, count, acc);
    }
  }

  const Sddmm& p_;
  Real* const acc_;
  const Panels<Real> a_, b_;
};

void sddmm(const Sddmm& p, void* scratch, Workers& workers) {
  with_real(p.dtype, [&](auto real) { Dots<decltype(real)>(p, scratch, workers).run(workers); });
}

}  // namespace
}  // namespace jaxsparse::csr

template <>
const jaxsparse::csr::CpuSddmm& jaxsparse::kernels_for<jaxsparse::csr::CpuSddmm, jaxsparse::kCompiledIsa>() {
  static constexpr csr::CpuSddmm kernels = {csr::sddmm};
  return kernels;
}
