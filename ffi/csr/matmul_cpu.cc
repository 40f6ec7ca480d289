// The compressed-row product on the CPU, compiled once per instruction set. A task gathers one panel of x for
// one span.
#include "common/simd_epilogue.h"
#include "csr/cpu_span.h"

namespace jaxsparse::csr {
namespace {

template <typename Real>
class Gather {
  static constexpr int kWidth = kLanes<Real>;

 public:
  Gather(const Matmul& p, char* scratch, Workers& workers)
      : p_(p),
        spans_(p.spans(kCpuSpan)),
        partials_(p, kCpuSpan, scratch),
        x_(CpuPanels(p), {{p.m, p.first.columns, p.m > 1}, p.x, p.dtype, p.matrices},
           scratch + scratch_bytes(p, kCpuSpan), workers) {}

  void run(Workers& workers) const {
    const int64_t panels = x_.count(), spans = p_.matrices * spans_;
    workers.for_each(spans * panels, 2.0 * spans * kCpuSpan * ceil_div(p_.m, kWidth), [&](int64_t task) {
      multiply_span(task / spans_ / panels, task / spans_ % panels, task % spans_);
    });
    workers.for_each(spans, double(spans) * ceil_div(p_.m, kWidth), [&](int64_t span) { mend(span); });
  }

 private:
  struct Terms {
    SpanBuffer<int32_t> columns;
    SpanBuffer<Real> values;
  };

  // Where the sums of a span's rows go.
  struct Target {
    void* data;
    DType dtype;
    int64_t offset;
    bool relu = false;

    HOST_DEVICE void put(int token, int count, Simd<Real> sums) const {
      if (relu) sums = sums < 0 ? 0 : sums;
      store<Real>(data, dtype, offset + token, 1, count, sums);
    }
  };

  Target result(int64_t matrix, int row, int token) const {
    return {p_.result, p_.result_dtype, (matrix * p_.first.rows + row) * p_.m + token, p_.relu};
  }

  void multiply_span(int matrix, int panel, int index) const {
    const Span span(p_.pattern(matrix), index);
    Terms terms;
    const int64_t number = matrix * spans_ + index, offset = p_.values_offset(matrix);
    const int token = panel * x_.tokens, tokens = least(x_.tokens, p_.m - token);
    if (panel == 0) {
      partials_.cuts[number] = {-1, index};
      if (span.first_row < span.open_row)
        partials_.cuts[number] = {span.first_row, int(span.rows.first_step(span.first_row) / kCpuSpan)};
    }
    const auto target = [&](int row) -> Target {
      if (row == span.open_row) return {partials_.tail(number), sum_dtype(p_.dtype), token};
      if (row == span.first_row) return {partials_.head(number), sum_dtype(p_.dtype), token};
      return result(matrix, row, token);
    };
    const Real* const x = x_.of(matrix, panel);
    if (x_.tokens == 1) {
      const int32_t* const indices = span.rows.indices + span.first_entry;
      const uint32_t last = p_.first.columns - 1;
      span.load_values(terms.values, p_.values, p_.dtype, offset,
                       [=](Simd<Real> values, int64_t i, int64_t count) {
                         return values * at_columns(x, indices + i, count, last);
                       });
      return span.for_each_row([&](int row, int begin, int end) {
        target(row).put(0, 1, Simd<Real>{total(terms.values.at, begin, end)});
      });
    }
    span.load_columns(terms.columns);
    span.load_values(terms.values, p_.values, p_.dtype, offset);
    with_vectors<Real>(tokens, [&](auto vectors) {
      span.for_each_row([&](int row, int begin, int end) {
        x_.cached ? multiply_row<vectors, false>(terms, begin, end, x, tokens, target(row))
                  : multiply_row<vectors, true>(terms, begin, end, x, tokens, target(row));
      });
    });
  }

  // For one token: x at the columns of up to a vector of entries.
  HOST_DEVICE static Simd<Real> at_columns(const Real* x, const int32_t* indices, int64_t count,
                                           uint32_t last) {
    using Columns = Simd<uint32_t, Real>;
    const Columns read =
        read_first<Real>(indices, count, [](const int32_t* all) { return read_as<Columns>(all); });
    return gather<Real>(x, read < last ? read : last - Columns{});
  }

  // Narrow panels keep several sets of sums, so that no addition waits for the last.
  template <int Vectors, bool Prefetch>
  HOST_DEVICE void multiply_row(const Terms& terms, int64_t begin, int64_t end, const Real* x, int tokens,
                                Target to) const {
    constexpr int kSets = ceil_div(4, Vectors);
    const int64_t pitch = x_.pitch;
    Simd<Real> sums[kSets][Vectors];
#pragma GCC unroll 16
    for (int i = 0; i < kSets * Vectors; ++i) sums[i / Vectors][i % Vectors] = Simd<Real>{};
    const auto add = [&](int set, int64_t i) {
      if (Prefetch) prefetch_row<Vectors>(x + terms.columns.at[i + kAhead] * pitch);
      const Real* const row = x + terms.columns.at[i] * pitch;
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) sums[set][v] += terms.values.at[i] * widen(row + v * kWidth);
    };
    for (; begin + kSets <= end; begin += kSets) {
#pragma GCC unroll 4
      for (int set = 0; set < kSets; ++set) add(set, begin + set);
    }
    for (; begin < end; ++begin) add(0, begin);
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) {
#pragma GCC unroll 4
      for (int set = 1; set < kSets; ++set) sums[0][v] += sums[set][v];
      to.put(v * kWidth, tokens - v * kWidth, sums[0][v]);
    }
  }

  void mend(int64_t number) const {
    const Cut cut = partials_.cuts[number];
    if (cut.row < 0) return;
    const int64_t matrix = number / spans_;
    for (int token = 0; token < p_.m; token += kWidth) {
      Simd<Real> sums = load<Real>(partials_.head(number) + token, p_.m - token);
      for (int64_t span = matrix * spans_ + cut.first_span; span < number; ++span)
        sums += load<Real>(partials_.tail(span) + token, p_.m - token);
      result(matrix, cut.row, 0).put(token, p_.m - token, sums);
    }
  }

  const Matmul& p_;
  const int64_t spans_;  // of a matrix
  const Partials<Real> partials_;
  const Panels<Real> x_;
};

void matmul(const Matmul& p, void* scratch, Workers& workers) {
  with_real(p.dtype,
            [&](auto real) { Gather<decltype(real)>(p, static_cast<char*>(scratch), workers).run(workers); });
}

}  // namespace
}  // namespace jaxsparse::csr

template <>
const jaxsparse::csr::CpuMatmul&
jaxsparse::kernels_for<jaxsparse::csr::CpuMatmul, jaxsparse::kCompiledIsa>() {
  static constexpr csr::CpuMatmul kernels = {csr::matmul};
  return kernels;
}
