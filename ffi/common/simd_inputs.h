// Copies of a dense operand in the type of the sums, laid out for CPU kernels.
#pragma once

#include "common/simd.h"
#include "common/workers.h"

namespace jaxsparse {
namespace {

struct Dense : Extent {
  const void* data;
  DType dtype;
  int matrices;
};

template <typename Real>
Real* aligned(void* scratch) {
  return reinterpret_cast<Real*>(round_up(reinterpret_cast<uintptr_t>(scratch), 64));
}

// The square of x from `at` on, with zeros past the edges. Its vectors hold tokens, or else features.
template <typename Real>
HOST_DEVICE void load_square(Square<Real>& square, const Dense& x, TileCoord at, bool of_tokens) {
  const int tokens = x.tokens - at.token, features = x.features - at.feature;
  const int rows = x.tokens_last ? features : tokens, columns = x.tokens_last ? tokens : features;
  const int64_t offset = x.offset(at), pitch = x.tokens_last ? x.tokens : x.features;
  for (int i = 0; i < kLanes<Real>; ++i)
    square[i] =
        i < rows && columns > 0 ? load<Real>(x.data, x.dtype, offset + i * pitch, columns) : Simd<Real>{};
  if (of_tokens != x.tokens_last) transpose<Real>(square);
}

// Writes to[matrix][token][pitch], with zeros past the last feature. The pitch is a whole number of vectors.
template <typename Real>
void copy_rows(Real* to, int pitch, const Dense& x, Workers& workers) {
  constexpr int kSide = kLanes<Real>;
  const int64_t down = ceil_div(x.tokens, kSide);
  workers.for_each(x.matrices * down, double(x.matrices) * x.tokens * pitch / kSide, [&](int64_t task) {
    const int matrix = task / down, token = task % down * kSide;
    for (int feature = 0; feature < pitch; feature += kSide) {
      Square<Real> square;
      load_square<Real>(square, x, {matrix, token, feature}, /*of_tokens=*/false);
      for (int t = 0; t < least(kSide, x.tokens - token); ++t)
        write_as(to + (int64_t{matrix} * x.tokens + token + t) * pitch + feature, square[t]);
    }
  });
}

// Copies rows of a panel, from `at` to `bottom`, where x has its tokens last and so needs no transposing.
template <typename Real>
void copy_strip(Real* panel, int64_t pitch, Dense x, TileCoord at, int bottom, int tokens) {
  with_type<Real>(x.dtype, [=](auto type) {
    const auto* from = static_cast<const decltype(type)*>(x.data) + x.offset(at);
    for (int64_t feature = at.feature; feature < bottom; ++feature) {
      for (int t = 0; t < tokens; t += kLanes<Real>) {
        const int64_t source = (feature - at.feature) * x.tokens + t;
        write_as(panel + feature * pitch + t,
                 feature < x.features ? load<Real>(from + source, tokens - t) : Simd<Real>{});
      }
    }
  });
}

// Writes to[matrix][panel][rows][panel_tokens], a row for each feature and zeros past the last. Both sizes
// are whole numbers of vectors. Vectors that would hold no token are left unwritten.
template <typename Real>
void copy_panels(Real* to, int rows, int panel_tokens, const Dense& x, Workers& workers) {
  constexpr int kSide = kLanes<Real>, kStrip = 512;
  const int64_t panels = ceil_div(x.tokens, panel_tokens), strips = ceil_div(rows, kStrip);
  workers.for_each(x.matrices * panels * strips, double(x.matrices) * x.tokens * rows, [&](int64_t task) {
    const int matrix = task / strips / panels, first = task / strips % panels * panel_tokens;
    const int top = task % strips * kStrip, bottom = least(rows, top + kStrip);
    Real* panel = to + task / strips * rows * panel_tokens;
    const int tokens = least(panel_tokens, x.tokens - first);
    if (x.tokens_last) return copy_strip(panel, panel_tokens, x, {matrix, first, top}, bottom, tokens);
    for (int t = 0; t < tokens; t += kSide) {
      for (int feature = top; feature < bottom; feature += kSide) {
        Square<Real> square;
        load_square<Real>(square, x, {matrix, first + t, feature}, /*of_tokens=*/true);
        for (int f = 0; f < kSide; ++f) write_as(panel + int64_t{feature + f} * panel_tokens + t, square[f]);
      }
    }
  });
}

// Runs a kernel that makes such copies, for the types of a product's values and sums.
template <template <typename, typename> class Kernel, typename Product>
void run_typed(const Product& p, void* scratch, Workers& workers) {
  with_acc(p.dtype, [&](auto sum) {
    using Real = decltype(sum);
    with_type<Real>(p.values_dtype,
                    [&](auto type) { Kernel<decltype(type), Real>(p, scratch).run(workers); });
  });
}

}  // namespace
}  // namespace jaxsparse
