// The softmax of CSR rows on the CPU, and their totals, compiled once per instruction set. Each merge-path
// tile treats its splits as whole rows, and a fixup then rewrites the rows that lie in several tiles.
#include <limits>

#include "common/simd_epilogue.h"
#include "csr/cpu_merge_path.h"

namespace jaxsparse::csr {
namespace {

// Computes exp(x) for x up to zero, or NaN. With x = n log 2 + r, it is 2^n times a Taylor series in r. What
// would be subnormal is zero.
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
      : p_(p), path_tiles_(p.path_tiles(kCpuPathTile)), splits_(static_cast<Split<Real>*>(scratch)) {}

  void run(Workers& workers) const {
    const int64_t path_tiles = p_.matrices * path_tiles_;
    const double work = 2.0 * path_tiles * kCpuPathTile;
    workers.for_each(path_tiles, work,
                     [&](int64_t path_tile) { visit(path_tile / path_tiles_, path_tile % path_tiles_); });
    workers.for_each(path_tiles, work, [&](int64_t path_tile) { fixup(path_tile, 0), fixup(path_tile, 1); });
  }

 private:
  // Applies fn to one row's part of a PathTileBuffer. It writes whole vectors, whose excess the next row
  // overwrites.
  template <typename Fn>
  HOST_DEVICE static void update(const Real* from, Real* to, int64_t begin, int64_t end, Fn fn) {
    do {
      const Simd<Real> results = fn(widen(from + begin));
      std::memcpy(to + begin, &results, sizeof results);
    } while ((begin += kWidth) < end);
  }

  // Normalises the weights, or gives the row's total if totals are wanted.
  HOST_DEVICE Simd<Real> finish(Simd<Real> weights, Real sum) const {
    return p_.totals ? sum - Simd<Real>{} : weights * (sum == 0 ? 0 : 1 / sum);
  }

  void put(const Real* numbers, int64_t offset, int count) const {
    for (int i = 0; i < count; i += kWidth)
      store<Real>(p_.result, p_.result_dtype, offset + i, 1, count - i, widen(numbers + i));
  }

  void visit(int matrix, int index) const {
    const MergePathTile path_tile(p_.pattern(matrix), index);
    const int64_t offset = int64_t{matrix} * p_.first.nse;
    PathTileBuffer<Real> buffer, spare;
    path_tile.load_values(buffer, p_.values, p_.dtype, offset);
    Real* const numbers = buffer.at;
    Split<Real> splits[] = {{0, 0, path_tile.first_row < path_tile.open_row ? path_tile.first_row : -1},
                            {0, 0, path_tile.open_row < p_.first.rows ? path_tile.open_row : -1}};
    if (!p_.totals) {
      path_tile.for_each_row([&](int row, int begin, int end) {
        // This may drop a NaN, which reaches the total all the same.
        const Real largest =
            reduce(numbers, begin, end, kLowest, [](auto a, auto b) { return a < b ? b : a; });
        update(numbers, spare.at, begin, end, [&](Simd<Real> values) { return values - largest; });
        for (Split<Real>& split : splits) split.largest = split.row == row ? largest : split.largest;
      });
      for (int i = 0; i < path_tile.entries; i += kWidth)
        *reinterpret_cast<Simd<Real>*>(numbers + i) = exponential(widen(spare.at + i));
    }
    path_tile.for_each_row([&](int row, int begin, int end) {
      const Real sum = row < p_.first.rows ? total(numbers, begin, end) : 0;
      update(numbers, spare.at, begin, end,
             [&](Simd<Real> weights) { return row < p_.first.rows ? finish(weights, sum) : Simd<Real>{}; });
      for (Split<Real>& split : splits) split.total = split.row == row ? sum : split.total;
    });
    put(spare.at, offset + path_tile.first_entry, path_tile.entries);
    std::memcpy(splits_ + 2 * (matrix * path_tiles_ + index), splits, sizeof splits);
  }

  void fixup(int64_t number, int which) const {
    const int matrix = number / path_tiles_, row = splits_[2 * number + which].row;
    if (row < 0) return;
    const Placing at(p_.pattern(matrix), row, number % path_tiles_, kCpuPathTile);
    if (at.first_path_tile >= at.last_path_tile) return;
    const Split<Real>* const splits = splits_ + 2 * matrix * path_tiles_;
    Real largest = kLowest;
    double sum = 0;
    for (int path_tile = at.first_path_tile; path_tile <= at.last_path_tile; ++path_tile) {
      const Split<Real>& split = splits[at.split(path_tile)];
      if (split.largest > largest) sum *= exp(double(largest) - split.largest), largest = split.largest;
      sum += split.total * exp(double(split.largest) - largest);
    }
    const int64_t offset = int64_t{matrix} * p_.first.nse + at.begin;
    for (int i = 0, count = at.end - at.begin; i < count; i += kWidth) {
      const Simd<Real> weights =
          exponential(load<Real>(p_.values, p_.dtype, offset + i, count - i) - largest);
      store<Real>(p_.result, p_.result_dtype, offset + i, 1, count - i, finish(weights, sum));
    }
  }

  const Softmax& p_;
  const int64_t path_tiles_;  // of a matrix
  Split<Real>* const splits_;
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
