// The sampled compressed-row product on the CPU, compiled once per instruction set. Each panel of tokens
// passes through all spans, and adds to the sums of those before it.
#include "common/simd_epilogue.h"
#include "csr/cpu_span.h"

namespace jaxsparse::csr {
namespace {

template <typename Real>
class Dots {
  static constexpr int kWidth = kLanes<Real>;

 public:
  Dots(const Sampled& p, void* scratch, Workers& workers)
      : p_(p),
        sums_(static_cast<Real*>(scratch)),
        a_(panels(p.a, p.first.rows, 0, workers)),
        b_(panels(p.b, p.first.columns, a_.copy_bytes(p.first.rows), workers)) {}

  void run(Workers& workers) const {
    const int64_t spans = p_.spans(kCpuSpan);
    const double work = 2.0 * p_.matrices * spans * kCpuSpan * ceil_div(a_.tokens, kWidth);
    for (int panel = 0; panel < a_.count(); ++panel) {
      with_vectors<Real>(least(a_.tokens, p_.m - panel * a_.tokens), [&](auto vectors) {
        workers.for_each(p_.matrices * spans, work,
                         [&](int64_t task) { sample_span<vectors>(task / spans, panel, task % spans); });
      });
    }
  }

 private:
  Panels<Real> panels(const void* data, int rows, int64_t skipped, Workers& workers) const {
    char* const copies = reinterpret_cast<char*>(sums_ + int64_t{p_.matrices} * p_.first.nse);
    return {CpuPanels(p_), {{p_.m, rows, true}, data, p_.dtype, p_.matrices}, copies + skipped, workers};
  }

  template <int Vectors>
  void sample_span(int matrix, int panel, int index) const {
    const Span span(p_.pattern(matrix), index);
    SpanBuffer<int32_t> rows, columns;
    span.load_columns(columns);
    int live = 0;
    span.for_each_row([&](int row, int begin, int end) {
      if (row == p_.first.rows) return;
      for (int i = begin; i < end; ++i) rows.at[i] = row;
      live = end;
    });
    for (int i = 0; i < kWidth; ++i) rows.at[live + i] = 0;

    const Real *const a = a_.of(matrix, panel), *const b = b_.of(matrix, panel);
    const int64_t pitch = a_.pitch, offset = int64_t{matrix} * p_.first.nse + span.first_entry;
    for (int first = 0; first < span.entries; first += kWidth) {
      const int count = span.entries - first;
      Simd<Real> sums = {};
      if (first < live) {
        Square<Real> dots = {};
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) {
          if (!b_.cached) prefetch_row<Vectors>(b + columns.at[first + i + kAhead] * pitch);
          const Real *left = a + rows.at[first + i] * pitch, *right = b + columns.at[first + i] * pitch;
          for (int v = 0; v < Vectors; ++v) dots[i] += widen(left + v * kWidth) * widen(right + v * kWidth);
        }
        sums = keep_first<Real>(sum_each<Real>(dots), live - first);
        if (panel > 0) sums += load<Real>(sums_ + offset + first, count);
      }
      panel + 1 < a_.count() ? store<Real>(sums_, sum_dtype(p_.dtype), offset + first, 1, count, sums)
                             : store<Real>(p_.result, p_.result_dtype, offset + first, 1, count, sums);
    }
  }

  const Sampled& p_;
  Real* const sums_;
  const Panels<Real> a_, b_;
};

void sampled(const Sampled& p, void* scratch, Workers& workers) {
  with_real(p.dtype, [&](auto real) { Dots<decltype(real)>(p, scratch, workers).run(workers); });
}

}  // namespace
}  // namespace jaxsparse::csr

template <>
const jaxsparse::csr::CpuSampled&
jaxsparse::kernels_for<jaxsparse::csr::CpuSampled, jaxsparse::kCompiledIsa>() {
  static constexpr csr::CpuSampled kernels = {csr::sampled};
  return kernels;
}
