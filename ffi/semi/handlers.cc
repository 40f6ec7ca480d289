#include "semi/handlers.h"

#include <algorithm>

namespace jaxsparse::semi {
namespace {

// Reads the shape of the stored matrices, given their number of rows.
ffi::Error read_shape(int64_t k, const ffi::AnyBuffer& values, const ffi::AnyBuffer& meta, Shape* shape,
                      bool nibbles = false) {
  const auto broken = [&](const std::string& rule) {
    return invalid(rule, {{"values", values}, {"meta", meta}});
  };
  const int64_t n = last_dimension(values), words = ceil_div(k, 16),
                rows = 8 * ceil_div(k, nibbles ? 32 : 16);
  if (meta.element_type() != ffi::U16) return broken("meta must be uint16");
  if (k == 0 || values.element_count() == 0 || meta.element_count() == 0)
    return broken("no operand may be empty");
  if (last_dimension(values, 1) != rows || last_dimension(meta, 1) != words || last_dimension(meta) != n) {
    return broken("a matrix of " + std::to_string(k) + " rows needs values[..., " + std::to_string(rows) +
                  ", n] and meta[..., " + std::to_string(words) + ", n]");
  }
  const int64_t matrices = values.element_count() / (rows * n), patterns = meta.element_count() / (words * n);
  if (matrices % patterns) return broken("the number of patterns must divide the number of matrices");
  if (std::max({matrices, k, n}) > kMaxDimension)
    return broken("no size may exceed " + std::to_string(kMaxDimension));
  *shape = {int(matrices), Divisor(matrices / patterns), int(k), int(n)};
  return ffi::Error::Success();
}

ffi::Error read_groups(const ffi::AnyBuffer& scales, int size, Matmul* p) {
  const auto broken = [&](const char* rule) { return invalid(rule, {{"group_scales", scales}}); };
  if (size <= 0 || size % kRun) return broken("group_size must be a positive multiple of 32");
  if (size_of(p->values_dtype) > 1 || size_of(p->dtype) == 1)
    return broken("groups need values of 8 or 4 bits, and x in bfloat16, float16 or float32");
  const int64_t count = ceil_div(int64_t{p->k}, size);
  if (dtype_of(scales) != DType::kF32 || last_dimension(scales) != p->n ||
      last_dimension(scales, 1) != count || int64_t(scales.element_count()) != p->matrices * count * p->n) {
    return broken("group scales must be float32, one for each group of each column of each matrix");
  }
  p->groups = {static_cast<const float*>(scales.untyped_data()), int(count), Divisor(size / kRun)};
  return ffi::Error::Success();
}

}  // namespace

ffi::Error read_matmul(const Extras& extras, ffi::AnyBuffer x, ffi::AnyBuffer values, ffi::AnyBuffer meta,
                       ffi::RemainingArgs rest, ffi::AnyBuffer y, Options options, Matmul* p) {
  const auto broken = [&](const std::string& rule) {
    return invalid(rule, {{"x", x}, {"values", values}, {"y", y}});
  };
  const bool nibbles = extras.group_scales && values.element_type() == ffi::U8;
  JAXSPARSE_CHECK(read_shape(last_dimension(x), values, meta, p, nibbles));
  JAXSPARSE_CHECK(read_dtypes(x, values, &p->dtype, &p->values_dtype, nibbles));
  if (extras.group_scales) JAXSPARSE_CHECK(read_groups(*extras.group_scales, extras.group_size, p));
  JAXSPARSE_CHECK(extras.apply_to(p));
  if (p->ragged.sizes && size_of(p->dtype) == 1) return broken("a ragged product needs x in 16 bits or more");
  const int64_t rows = x.element_count() / p->k;
  if (rows == 0 || rows % p->planes())
    return broken("x must have the same number of rows, one or more, for each matrix");
  if (last_dimension(y) != p->n || int64_t(y.element_count() / p->n) != rows) {
    return broken("y must have the rows of x and the columns of values");
  }
  if (rows / p->planes() > kMaxDimension)
    return broken("no size may exceed " + std::to_string(kMaxDimension));
  p->m = rows / p->planes();
  p->x = x.untyped_data(), p->values = values.untyped_data(),
  p->meta = static_cast<uint16_t*>(meta.untyped_data());
  return read_output(y, rest, options, p, extras.skipped);
}

ffi::Error read_convert(Conversion conversion, ffi::AnyBuffer dense, ffi::AnyBuffer values,
                        ffi::AnyBuffer meta, Convert* p) {
  const auto broken = [&](const char* rule) {
    return invalid(rule, {{"dense", dense}, {"values", values}, {"meta", meta}});
  };
  JAXSPARSE_CHECK(read_shape(last_dimension(dense, 1), values, meta, p));
  if (!dtype_of(dense) || *dtype_of(dense) > DType::kF64 || dense.element_type() != values.element_type()) {
    return broken("dense and values must have one dtype: bfloat16, float16, float32 or float64");
  }
  if (last_dimension(dense) != p->n || int64_t(dense.element_count()) != p->dense_offset(p->matrices)) {
    return broken("dense must have as many matrices and columns as values");
  }
  if (conversion == Conversion::kPack && p->sharers.value != 1)
    return broken("packing makes one pattern for each matrix");
  p->conversion = conversion, p->element_size = size_of(*dtype_of(dense));
  p->dense = dense.untyped_data(), p->values = values.untyped_data(),
  p->meta = static_cast<uint16_t*>(meta.untyped_data());
  return ffi::Error::Success();
}

ffi::Error read_transposable(std::optional<ffi::AnyBuffer> dense, ffi::AnyBuffer values, ffi::AnyBuffer meta,
                             ffi::AnyBuffer values_t, ffi::AnyBuffer meta_t, Transposable* p) {
  const auto broken = [&](const char* rule) {
    return invalid(rule, {{"values", values}, {"values_t", values_t}});
  };
  Shape first, second;
  JAXSPARSE_CHECK(read_shape(last_dimension(values_t), values, meta, &first));
  JAXSPARSE_CHECK(read_shape(last_dimension(values), values_t, meta_t, &second));
  if (first.k % 16 || first.n % 16) return broken("to pack both ways, sides must be multiples of 16");
  if (first.matrices != second.matrices || first.sharers.value != 1 || second.sharers.value != 1)
    return broken("both packings must have as many matrices, and a pattern for each");
  const auto dtype = dtype_of(values);
  if (!dtype || *dtype > DType::kF64 || dtype_of(values_t) != dtype)
    return broken("both packings must have one dtype: bfloat16, float16, float32 or float64");
  Convert checked;
  if (dense) JAXSPARSE_CHECK(read_convert(Conversion::kPack, *dense, values, meta, &checked));
  if (dense && checked.k != first.k)
    return invalid("dense must have whole words of rows", {{"dense", *dense}});
  *p = {first.matrices,
        first.k,
        first.n,
        *dtype,
        dense ? dense->untyped_data() : nullptr,
        values.untyped_data(),
        values_t.untyped_data(),
        static_cast<uint16_t*>(meta.untyped_data()),
        static_cast<uint16_t*>(meta_t.untyped_data())};
  return ffi::Error::Success();
}

}  // namespace jaxsparse::semi
