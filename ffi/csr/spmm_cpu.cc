// SpMM and SpMV on the CPU, compiled once per instruction set. A task gathers one panel of x for one merge-
// path tile.
#include "common/simd_epilogue.h"
#include "csr/cpu_merge_path.h"

namespace jaxsparse::csr {
namespace {

template <typename Real>
class Gather {
  static constexpr int kWidth = kLanes<Real>;

 public:
  Gather(const Spmm& p, char* scratch, Workers& workers)
      : p_(p),
        path_tiles_(p.path_tiles(kCpuPathTile)),
        partials_(p, kCpuPathTile, scratch),
        x_(CpuPanels(p), {{p.m, p.first.columns, p.m > 1}, p.x, p.dtype, p.matrices},
           scratch + scratch_bytes(p, kCpuPathTile), workers) {}

  void run(Workers& workers) const {
    const int64_t panels = x_.count(), path_tiles = p_.matrices * path_tiles_;
    workers.for_each(
        path_tiles * panels, 2.0 * path_tiles * kCpuPathTile * ceil_div(p_.m, kWidth), [&](int64_t task) {
          multiply_path_tile(task / path_tiles_ / panels, task / path_tiles_ % panels, task % path_tiles_);
        });
    workers.for_each(path_tiles, double(path_tiles) * ceil_div(p_.m, kWidth),
                     [&](int64_t path_tile) { fixup(path_tile); });
  }

 private:
  struct Terms {
    PathTileBuffer<int32_t> columns;
    PathTileBuffer<Real> values;
  };

  // Where the sums of a tile's rows go.
  struct Target {
    void* data;
    DType dtype;
    int64_t offset;
    bool relu = false;

    HOST_DEVICE void put(int token, int count, Simd<Real> acc) const {
      if (relu) acc = acc < 0 ? 0 : acc;
      store<Real>(data, dtype, offset + token, 1, count, acc);
    }
  };

  Target result(int64_t matrix, int row, int token) const {
    return {p_.result, p_.result_dtype, (matrix * p_.first.rows + row) * p_.m + token, p_.relu};
  }

  void multiply_path_tile(int matrix, int panel, int index) const {
    const MergePathTile path_tile(p_.pattern(matrix), index);
    Terms terms;
    const int64_t number = matrix * path_tiles_ + index, offset = p_.values_offset(matrix);
    const int token = panel * x_.tokens, tokens = least(x_.tokens, p_.m - token);
    if (panel == 0) {
      partials_.carry_outs[number] = {-1, index};
      if (path_tile.first_row < path_tile.open_row)
        partials_.carry_outs[number] = {path_tile.first_row,
                                        int(path_tile.rows.first_step(path_tile.first_row) / kCpuPathTile)};
    }
    const auto target = [&](int row) -> Target {
      if (row == path_tile.open_row) return {partials_.tail(number), acc_dtype(p_.dtype), token};
      if (row == path_tile.first_row) return {partials_.head(number), acc_dtype(p_.dtype), token};
      return result(matrix, row, token);
    };
    if (x_.tokens == 1) {
      const Real* const x = x_.of(matrix, panel).first;
      const int32_t* const indices = path_tile.rows.indices + path_tile.first_entry;
      const uint32_t last = p_.first.columns - 1;
      path_tile.load_values(terms.values, p_.values, p_.dtype, offset,
                            [=](Simd<Real> values, int64_t i, int64_t count) {
                              return values * at_columns(x, indices + i, count, last);
                            });
      return path_tile.for_each_row([&](int row, int begin, int end) {
        target(row).put(0, 1, Simd<Real>{total(terms.values.at, begin, end)});
      });
    }
    path_tile.load_columns(terms.columns);
    path_tile.load_values(terms.values, p_.values, p_.dtype, offset);
    with_vectors<Real>(tokens, [&](auto vectors) {
      const auto multiply = [&](auto x, auto cached) {
        path_tile.for_each_row([&](int row, int begin, int end) {
          multiply_row<vectors, cached>(terms, begin, end, x, tokens, target(row));
        });
      };
      if (x_.cached) return multiply(x_.of(matrix, panel), std::true_type());
      with_element<Real>(x_.dtype, [&](auto type) {
        multiply(x_.template of<decltype(type)>(matrix, panel), std::false_type());
      });
    });
  }

  // Gathers x at the columns of up to a vector of entries, for SpMV.
  HOST_DEVICE static Simd<Real> at_columns(const Real* x, const int32_t* indices, int64_t count,
                                           uint32_t last) {
    using Columns = Simd<uint32_t, Real>;
    const Columns read =
        read_first<Real>(indices, count, [](const int32_t* all) { return read_as<Columns>(all); });
    return gather<Real>(x, read < last ? read : last - Columns{});
  }

  // Narrow panels keep several sets of sums, so that no addition waits for the last. A cached panel always
  // has whole vectors.
  template <int Vectors, bool Cached, typename E>
  HOST_DEVICE void multiply_row(const Terms& terms, int64_t begin, int64_t end, Panel<Real, E> x, int tokens,
                                Target to) const {
    constexpr int kSets = ceil_div(4, Vectors);
    Simd<Real> acc[kSets][Vectors];
#pragma GCC unroll 16
    for (int i = 0; i < kSets * Vectors; ++i) acc[i / Vectors][i % Vectors] = Simd<Real>{};
    const auto add = [&](int set, int64_t i) {
      if (!Cached) prefetch_row<Real, Vectors>(x.row(terms.columns.at[i + kAhead]));
      const E* const row = x.row(terms.columns.at[i]);
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v)
        acc[set][v] +=
            terms.values.at[i] * (Cached ? widen(row + v * kWidth) : x.template vector<Vectors>(row, v));
    };
    for (; begin + kSets <= end; begin += kSets) {
#pragma GCC unroll 4
      for (int set = 0; set < kSets; ++set) add(set, begin + set);
    }
    for (; begin < end; ++begin) add(0, begin);
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) {
#pragma GCC unroll 4
      for (int set = 1; set < kSets; ++set) acc[0][v] += acc[set][v];
      to.put(v * kWidth, tokens - v * kWidth, acc[0][v]);
    }
  }

  void fixup(int64_t number) const {
    const CarryOut carry_out = partials_.carry_outs[number];
    if (carry_out.row < 0) return;
    const int64_t matrix = number / path_tiles_;
    for (int token = 0; token < p_.m; token += kWidth) {
      Simd<Real> acc = load<Real>(partials_.head(number) + token, p_.m - token);
      for (int64_t path_tile = matrix * path_tiles_ + carry_out.first_path_tile; path_tile < number;
           ++path_tile)
        acc += load<Real>(partials_.tail(path_tile) + token, p_.m - token);
      result(matrix, carry_out.row, 0).put(token, p_.m - token, acc);
    }
  }

  const Spmm& p_;
  const int64_t path_tiles_;  // of a matrix
  const Partials<Real> partials_;
  const Panels<Real> x_;
};

void spmm(const Spmm& p, void* scratch, Workers& workers) {
  with_real(p.dtype,
            [&](auto real) { Gather<decltype(real)>(p, static_cast<char*>(scratch), workers).run(workers); });
}

}  // namespace
}  // namespace jaxsparse::csr

template <>
const jaxsparse::csr::CpuSpmm& jaxsparse::kernels_for<jaxsparse::csr::CpuSpmm, jaxsparse::kCompiledIsa>() {
  static constexpr csr::CpuSpmm kernels = {csr::spmm};
  return kernels;
}
