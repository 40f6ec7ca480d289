// SpMM with the maximum or minimum in place of the sum, and its gradients, on the CPU. This is compiled once
// per instruction set. A task takes some whole rows.
#include "common/simd_epilogue.h"
#include "csr/cpu_merge_path.h"

namespace jaxsparse::csr {
namespace {

// Calls fn(matrix, pattern, row) on each row.
template <typename Fn>
void for_each_row(const Job& p, int m, Workers& workers, Fn fn) {
  constexpr int kRows = 32;
  const int64_t each = ceil_div(p.first.rows, kRows);
  workers.for_each(p.matrices * each, 1.0 * p.matrices * p.first.nse * m / 4, [&](int64_t task) {
    const Rows rows = p.pattern(task / each);
    for (int64_t row = task % each * kRows, end = least<int64_t>(row + kRows, rows.rows); row < end; ++row)
      fn(task / each, rows, row);
  });
}

// Calls fn(token, count) on each vector of a row of m tokens. All but the last have a constant count.
template <typename Real, typename Fn>
HOST_DEVICE void for_each_vector(int m, Fn fn) {
  int token = 0;
  for (; m - token >= kLanes<Real>; token += kLanes<Real>)
    fn(token, std::integral_constant<int, kLanes<Real>>());
  if (token < m) fn(token, m - token);
}

template <typename Real>
void find_extremes(const Spmm& p, Workers& workers) {
  const Real sign = p.reduce == Reduce::kMin ? -1 : 1;
  for_each_row(p, p.m, workers, [&, m = int64_t{p.m}](int64_t matrix, const Rows& rows, int row) {
    const Real *const values = static_cast<const Real*>(p.values) + p.values_offset(matrix),
                      *const x = static_cast<const Real*>(p.x) + matrix * rows.columns * m;
    const int64_t offset = (matrix * rows.rows + row) * m;
    const int first = rows.start(row), end = rows.start(row + 1);
    for_each_vector<Real>(m, [&](int token, auto count) {
      Simd<Real> best = -Real(__builtin_inf()) - Simd<Real>{};
      Index<Real> winners = Index<Real>{} + (first < end ? first : -1);
      for (int entry = first; entry < end; ++entry) {
        const Simd<Real> term = sign * values[entry] * load<Real>(x + rows.column(entry) * m + token, count);
        const Index<Real> stays = (best != best) | (term <= best);
        best = stays ? best : term, winners = stays ? winners : Index<Real>{} + entry;
      }
      const auto numbers = __builtin_convertvector(winners, Simd<int32_t, Real>);
      store<Real>(p.result, p.dtype, offset + token, 1, count, first < end ? sign * best : Simd<Real>{});
      std::memcpy(p.winners + offset + token, &numbers, 4 * count);
    });
  });
}

template <typename Real>
void sum_winners(const Spmm& p, Workers& workers) {
  for_each_row(p, p.m, workers, [&, m = int64_t{p.m}](int64_t matrix, const Rows& rows, int row) {
    const Real* const values = static_cast<const Real*>(p.values) + p.values_offset(matrix);
    for_each_vector<Real>(m, [&](int token, auto count) {
      Simd<Real> sum = {};
      for (int entry = rows.start(row), end = rows.start(row + 1); entry < end; ++entry) {
        const int own = p.original(matrix, entry);
        const int64_t at = (matrix * rows.columns + rows.column(entry)) * m + token;
        const auto winners = read_first<Real>(p.winners + at, count, [](const int32_t* all) {
          return __builtin_convertvector(read_as<Simd<int32_t, Real>>(all), Index<Real>);
        });
        sum += winners == own ? values[own] * load<Real>(static_cast<const Real*>(p.x) + at, count) : 0;
      }
      store<Real>(p.result, p.dtype, (matrix * rows.rows + row) * m + token, 1, count, sum);
    });
  });
}

template <typename Real>
void sample_winners(const Sddmm& p, Workers& workers) {
  __builtin_memset(p.result, 0, sizeof(Real) * p.matrices * p.first.nse);
  for_each_row(p, p.m, workers, [&, m = int64_t{p.m}](int64_t matrix, const Rows& rows, int row) {
    const int64_t offset = (matrix * rows.rows + row) * m;
    for (int64_t t = 0; t < m; ++t) {
      const uint32_t entry = p.winners[offset + t];
      if (entry < rows.start(row) || entry >= rows.start(row + 1)) continue;
      static_cast<Real*>(p.result)[matrix * rows.nse + entry] +=
          static_cast<const Real*>(p.a)[offset + t] *
          static_cast<const Real*>(p.b)[(matrix * rows.columns + rows.column(entry)) * m + t];
    }
  });
}

void spmm(const Spmm& p, void*, Workers& workers) {
  with_real(p.dtype, [&](auto real) {
    (p.reduce == Reduce::kWinners ? sum_winners<decltype(real)> : find_extremes<decltype(real)>)(p, workers);
  });
}

void sddmm(const Sddmm& p, void*, Workers& workers) {
  with_real(p.dtype, [&](auto real) { sample_winners<decltype(real)>(p, workers); });
}

}  // namespace
}  // namespace jaxsparse::csr

template <>
const jaxsparse::csr::CpuExtremes&
jaxsparse::kernels_for<jaxsparse::csr::CpuExtremes, jaxsparse::kCompiledIsa>() {
  static constexpr csr::CpuExtremes kernels = {csr::spmm, csr::sddmm};
  return kernels;
}
