#include "bitmap/handlers.h"

#include <algorithm>

namespace jaxsparse::bitmap {
namespace {

// Reads the stored matrices, given their number of rows.
ffi::Error read_shape(int64_t k, const ffi::AnyBuffer& values, const ffi::AnyBuffer& bits,
                      const ffi::AnyBuffer& offsets, Shape* shape) {
  const auto broken = [&](const std::string& rule) {
    return invalid(rule, {{"values", values}, {"bits", bits}, {"offsets", offsets}});
  };
  const int64_t n = last_dimension(bits), nse = last_dimension(values), words = ceil_div(k, kWordRows),
                tiles = ceil_div(k, kTileRows) * ceil_div(n, kStrip);
  if (bits.element_type() != ffi::U16 || offsets.element_type() != ffi::S32)
    return broken("bits must be uint16, and offsets int32");
  if (k == 0 || values.element_count() == 0 || bits.element_count() == 0)
    return broken("no operand may be empty");
  const int64_t matrices = values.element_count() / nse, patterns = bits.element_count() / (words * n);
  if (last_dimension(bits, 1) != words || last_dimension(offsets) != tiles + 1 ||
      int64_t(offsets.element_count()) != patterns * (tiles + 1)) {
    return broken("a matrix of " + std::to_string(k) + " rows needs bits[..., " + std::to_string(words) +
                  ", n] and offsets[..., " + std::to_string(tiles + 1) + "] for each pattern");
  }
  if (matrices % patterns) return broken("the number of patterns must divide the number of matrices");
  if (std::max({matrices, k, n, tiles}) > kMaxDimension || nse > INT32_MAX)
    return broken("no size may exceed " + std::to_string(kMaxDimension));
  *shape = {int(matrices),
            Divisor(matrices / patterns),
            int(k),
            int(n),
            int(nse),
            static_cast<const uint16_t*>(bits.untyped_data()),
            static_cast<const int32_t*>(offsets.untyped_data())};
  return ffi::Error::Success();
}

}  // namespace

ffi::Error read_matmul(const MatmulCall& call, Matmul* p) {
  const auto broken = [&](const std::string& rule) {
    return invalid(rule, {{"x", call.x}, {"bits", call.bits}, {"y", call.y}});
  };
  p->transposed = call.transposed;
  JAXSPARSE_CHECK(
      read_shape(last_dimension(call.transposed ? call.y : call.x), call.values, call.bits, call.offsets, p));
  JAXSPARSE_CHECK(read_dtypes(call.x, call.values, &p->dtype, &p->values_dtype));
  if (call.extras.group_size) return broken("a bitmap has no kernel for groups of inputs");
  JAXSPARSE_CHECK(call.extras.apply_to(p));
  if (last_dimension(call.x) != p->inputs() || last_dimension(call.y) != p->outputs())
    return broken("x and y must have the matrix's inputs and outputs");
  const int64_t rows = call.x.element_count() / p->inputs();
  if (rows == 0 || rows % p->planes() || int64_t(call.y.element_count() / p->outputs()) != rows)
    return broken("x and y must have the same number of rows, one or more, for each matrix");
  if (rows / p->planes() > kMaxDimension)
    return broken("no size may exceed " + std::to_string(kMaxDimension));
  p->m = rows / p->planes(), p->x = call.x.untyped_data(), p->values = call.values.untyped_data();
  Matmul oriented = *p;
  oriented.n = p->outputs();
  JAXSPARSE_CHECK(read_output(call.y, call.rest, call.options, &oriented, call.extras.skipped));
  p->out = oriented.out;
  return ffi::Error::Success();
}

ffi::Error read_convert(bool expands, ffi::AnyBuffer dense, ffi::AnyBuffer values, ffi::AnyBuffer bits,
                        ffi::AnyBuffer offsets, Convert* p) {
  const auto broken = [&](const char* rule) {
    return invalid(rule, {{"dense", dense}, {"values", values}, {"bits", bits}});
  };
  JAXSPARSE_CHECK(read_shape(last_dimension(dense, 1), values, bits, offsets, p));
  if (!dtype_of(dense) || dense.element_type() != values.element_type())
    return broken("dense and values must have one dtype, which kernels take");
  if (last_dimension(dense) != p->n || int64_t(dense.element_count()) != p->dense_offset(p->matrices))
    return broken("dense must have as many matrices as values, and as many columns as bits");
  p->expands = expands, p->element_size = size_of(*dtype_of(dense));
  p->dense = dense.untyped_data(), p->values = values.untyped_data();
  return ffi::Error::Success();
}

}  // namespace jaxsparse::bitmap
