// The softmax of compressed rows on the CPU, and their totals, compiled once per instruction set. Each span
// treats its pieces as whole rows, and the pieces of rows that were cut are then written again.
#include <limits>

#include "common/simd_epilogue.h"
#include "csr/cpu_span.h"

namespace jaxsparse::csr {
namespace {

// For x up to zero, or NaN. With x = n log 2 + r, it is 2^n times a Taylor series in r. What would be
// subnormal is zero.
HOST_DEVICE Simd<float> exponential(Simd<float> x) {
  constexpr float kRounder = 0x1.8p23f;  // leaves the nearest integer in the low bits of a sum
  const Simd<float> shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Simd<float> r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
  Simd<float> series = r * (1.0f / 5040) + 1.0f / 720;
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
  return x < -87.3f ? Simd<float>{} : series * Simd<float>((Simd<uint32_t>(shifted) + 127) << 23);
}

HOST_DEVICE Simd<double> exponential(Simd<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = exp(x[i]);
  return x;
}

template <typename Real>
class Rowwise {
  static constexpr int kWidth = kLanes<Real>;
  // A finite floor for maxima, so that -inf gives exp(-inf) and not NaN.
  static constexpr Real kLowest = std::numeric_limits<Real>::lowest();

 public:
  Rowwise(const Softmax& p, void* scratch)
      : p_(p), spans_(p.spans(kCpuSpan)), pieces_(static_cast<Piece<Real>*>(scratch)) {}

  void run(Workers& workers) const {
    const int64_t spans = p_.matrices * spans_;
    const double work = 2.0 * spans * kCpuSpan;
    workers.for_each(spans, work, [&](int64_t span) { visit(span / spans_, span % spans_); });
    workers.for_each(spans, work, [&](int64_t span) { mend(span, 0), mend(span, 1); });
  }

 private:
  // Applies fn to a piece of a SpanBuffer. It writes whole vectors, whose excess the next row overwrites.
  template <typename Fn>
  HOST_DEVICE static void update(const Real* from, Real* to, int64_t begin, int64_t end, Fn fn) {
    do {
      const Simd<Real> results = fn(widen(from + begin));
      std::memcpy(to + begin, &results, sizeof results);
    } while ((begin += kWidth) < end);
  }

  // From weights, or from anything if the totals are wanted, to results.
  HOST_DEVICE Simd<Real> finish(Simd<Real> weights, Real sum) const {
    return p_.totals ? sum - Simd<Real>{} : weights * (sum == 0 ? 0 : 1 / sum);
  }

  void put(const Real* numbers, int64_t offset, int count) const {
    for (int i = 0; i < count; i += kWidth)
      store<Real>(p_.result, p_.result_dtype, offset + i, 1, count - i, widen(numbers + i));
  }

  void visit(int matrix, int index) const {
    const Span span(p_.pattern(matrix), index);
    const int64_t offset = int64_t{matrix} * p_.first.nse;
    SpanBuffer<Real> buffer, spare;
    span.load_values(buffer, p_.values, p_.dtype, offset);
    Real* const numbers = buffer.at;
    Piece<Real> pieces[] = {{0, 0, span.first_row < span.open_row ? span.first_row : -1},
                            {0, 0, span.open_row < p_.first.rows ? span.open_row : -1}};
    if (!p_.totals) {
      span.for_each_row([&](int row, int begin, int end) {
        // This may drop a NaN, which reaches the total all the same.
        const Real largest =
            reduce(numbers, begin, end, kLowest, [](auto a, auto b) { return a < b ? b : a; });
        update(numbers, spare.at, begin, end, [&](Simd<Real> values) { return values - largest; });
        for (Piece<Real>& piece : pieces) piece.largest = piece.row == row ? largest : piece.largest;
      });
      for (int i = 0; i < span.entries; i += kWidth)
        *reinterpret_cast<Simd<Real>*>(numbers + i) = exponential(widen(spare.at + i));
    }
    span.for_each_row([&](int row, int begin, int end) {
      const Real sum = row < p_.first.rows ? total(numbers, begin, end) : 0;
      update(numbers, spare.at, begin, end,
             [&](Simd<Real> weights) { return row < p_.first.rows ? finish(weights, sum) : Simd<Real>{}; });
      for (Piece<Real>& piece : pieces) piece.total = piece.row == row ? sum : piece.total;
    });
    put(spare.at, offset + span.first_entry, span.entries);
    std::memcpy(pieces_ + 2 * (matrix * spans_ + index), pieces, sizeof pieces);
  }

  void mend(int64_t number, int which) const {
    const int matrix = number / spans_, row = pieces_[2 * number + which].row;
    if (row < 0) return;
    const Placing at(p_.pattern(matrix), row, number % spans_, kCpuSpan);
    if (at.first_span >= at.last_span) return;
    const Piece<Real>* const pieces = pieces_ + 2 * matrix * spans_;
    Real largest = kLowest;
    double sum = 0;
    for (int span = at.first_span; span <= at.last_span; ++span) {
      const Piece<Real>& piece = pieces[at.piece(span)];
      if (piece.largest > largest) sum *= exp(double(largest) - piece.largest), largest = piece.largest;
      sum += piece.total * exp(double(piece.largest) - largest);
    }
    const int64_t offset = int64_t{matrix} * p_.first.nse + at.begin;
    for (int i = 0, count = at.end - at.begin; i < count; i += kWidth) {
      const Simd<Real> weights =
          exponential(load<Real>(p_.values, p_.dtype, offset + i, count - i) - largest);
      store<Real>(p_.result, p_.result_dtype, offset + i, 1, count - i, finish(weights, sum));
    }
  }

  const Softmax& p_;
  const int64_t spans_;  // of a matrix
  Piece<Real>* const pieces_;
};

void softmax(const Softmax& p, void* scratch, Workers& workers) {
  with_real(p.dtype, [&](auto real) { Rowwise<decltype(real)>(p, scratch).run(workers); });
}

}  // namespace
}  // namespace jaxsparse::csr

template <>
const jaxsparse::csr::CpuSoftmax&
jaxsparse::kernels_for<jaxsparse::csr::CpuSoftmax, jaxsparse::kCompiledIsa>() {
  static constexpr csr::CpuSoftmax kernels = {csr::softmax};
  return kernels;
}
