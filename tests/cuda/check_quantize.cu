// Quantises rows of every length at the seams, among them rows of zeros, of tiny numbers and with a NaN or an
// infinity, and compares each code with a plain division.
#include <cfloat>

#include "quant/quantize.h"
#include "support.cuh"

using namespace jaxsparse;
using namespace jaxsparse::quant;

void add_special_rows(const Quantize& p) {
  for_each(int64_t{p.rows} * p.k, [=] __device__(int64_t i) {
    const int row = i / p.k;
    const bool last = i % p.k == p.k - 1;
    const float x = read(p.x, p.dtype, i);
    write(const_cast<void*>(p.x), p.dtype, i,
          row == 1           ? 0
          : row == 2         ? x * 1e-37f
          : row == 3 && last ? NAN
          : row == 4 && last ? -INFINITY
                             : x);
  });
}

unsigned wrong_rows(const Quantize& p) {
  return count_wrong(p.rows, 1, [=] __device__(int64_t row) -> bool {
    float largest = 0;
    for (int i = 0; i < p.k; ++i) {
      const float magnitude = fabs(read(p.x, p.dtype, row * p.k + i));
      if (magnitude > largest || magnitude != magnitude) largest = magnitude;
    }
    const bool integer = p.codes_dtype == DType::kI8, finite = largest <= FLT_MAX;
    const float scale = largest == 0 ? 1 : fmaxf(largest / (integer ? 127 : 448), FLT_MIN);
    bool wrong = finite ? p.scales[row] != scale : p.scales[row] == p.scales[row];
    for (int i = 0; i < p.k; ++i) {
      const float scaled = finite ? float(read(p.x, p.dtype, row * p.k + i)) / scale : 0;
      wrong |= read(p.codes, p.codes_dtype, row * p.k + i) != (integer ? rintf(scaled) : float(f8(scaled)));
    }
    return wrong;
  });
}

int main(int argc, char** argv) {
  Tally tally(argc, argv);
  for (const int k : {8, 248, 264, 520, 1032, 2056, 8200, 20008}) {
    for (const int rows : {1, 9, 37}) {
      for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
        for (const DType codes_dtype : {DType::kI8, DType::kF8}) {
          if (!tally.wants_next()) continue;
          const Buffer x = random_numbers(dtype, rows * k), codes = allocate(rows * k),
                       scales = allocate(4 * rows);
          const Quantize p = {
              rows, k, dtype, codes_dtype, x.get(), codes.get(), static_cast<float*>(scales.get())};
          add_special_rows(p);
          MUST(quantize(p, nullptr));
          tally.record(wrong_rows(p),
                       format("%d rows of dtype %d to dtype %d", rows, int(dtype), int(codes_dtype)));
        }
      }
    }
    tally.report(format("rows of %d", k));
  }
  return tally.status();
}
