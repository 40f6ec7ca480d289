#include "block/handlers.h"

#include <algorithm>

namespace jaxsparse::block {
namespace {

// The sizes that both products have.
struct Sizes {
  int matrices, m, features[2];
};

// `dense` are x and y, or a and b.
ffi::Error read_sizes(const ffi::AnyBuffer (&dense)[2], const ffi::AnyBuffer& values, const Axes& axes,
                      Sizes* sizes) {
  const auto broken = [&](const std::string& rule) {
    return invalid(rule, {{"dense", dense[0]}, {"dense", dense[1]}, {"values", values}});
  };
  if (values.dimensions().size() < 3) return broken("values must be [..., blocks, h, w]");
  if (!values.element_count() || !dense[0].element_count() || !dense[1].element_count())
    return broken("no operand may be empty");
  const int64_t nse = last_dimension(values) * last_dimension(values, 1) * last_dimension(values, 2);
  const int64_t matrices = values.element_count() / nse;
  const bool tokens_last[] = {axes.first_tokens_last, axes.second_tokens_last};
  int64_t tokens[2];
  for (int i = 0; i < 2; ++i) {
    const int64_t features = last_dimension(dense[i], tokens_last[i]), count = dense[i].element_count();
    if (features == 0 || count / features % matrices)
      return broken("a dense array must have the same number of tokens, one or more, for each matrix");
    tokens[i] = count / features / matrices;
    if (tokens_last[i] && tokens[i] != last_dimension(dense[i]))
      return broken("tokens that come last must be one dimension");
    if (std::max({matrices, nse, features, tokens[i]}) > kMaxDimension)
      return broken("no size may exceed " + std::to_string(kMaxDimension));
    sizes->features[i] = features;
  }
  if (tokens[0] != tokens[1]) return broken("the dense arrays must have the same tokens");
  sizes->matrices = matrices, sizes->m = tokens[0];
  return ffi::Error::Success();
}

ffi::Error read_walk(const Index& index, const ffi::AnyBuffer& values, int matrices, int64_t lines,
                     int64_t crossing_lines, bool ordered, Walk* walk) {
  const auto broken = [&](const std::string& rule) {
    return invalid(
        rule,
        {{"indptr", index.indptr}, {"indices", index.indices}, {"order", index.order}, {"values", values}});
  };
  const int64_t blocks = last_dimension(values, 2), patterns = index.indptr.element_count() / (lines + 1);
  for (const ffi::AnyBuffer& buffer : {index.indptr, index.indices, index.order}) {
    if (buffer.element_type() != ffi::S32) return broken("the pattern must be int32");
  }
  if (last_dimension(index.indptr) != lines + 1)
    return broken("indptr must have " + std::to_string(lines + 1) + " entries for each pattern");
  for (const ffi::AnyBuffer& buffer : {index.indices, index.order}) {
    if (last_dimension(buffer) != blocks || int64_t(buffer.element_count()) != patterns * blocks)
      return broken("indices and order must have one entry for each block of each pattern");
  }
  if (patterns == 0 || matrices % patterns)
    return broken("the number of patterns must divide the number of matrices");
  const auto data = [](const ffi::AnyBuffer& buffer) {
    return static_cast<const int32_t*>(buffer.untyped_data());
  };
  *walk = {data(index.indptr),  data(index.indices), ordered ? data(index.order) : nullptr, int(lines),
           int(crossing_lines), int(blocks),         Divisor(matrices / patterns)};
  return ffi::Error::Success();
}

}  // namespace

ffi::Error read_matmul(ffi::AnyBuffer x, ffi::AnyBuffer values, const Index& index, ffi::RemainingArgs extras,
                       ffi::AnyBuffer y, Options options, Axes axes, Matmul* p) {
  Sizes sizes;
  JAXSPARSE_CHECK(read_sizes({x, y}, values, axes, &sizes));
  const int64_t k = sizes.features[0], n = sizes.features[1];
  const int block_k = last_dimension(values, !axes.k_last), width = last_dimension(values, axes.k_last);
  *p = {sizes.matrices,         sizes.m, int(k), int(n), block_k, width, axes.k_last, axes.first_tokens_last,
        axes.second_tokens_last};
  p->x = x.untyped_data(), p->values = values.untyped_data();
  JAXSPARSE_CHECK(read_dtypes(x, values, &p->dtype, &p->values_dtype));
  JAXSPARSE_CHECK(read_walk(index, values, p->matrices, ceil_div(n, width), ceil_div(k, block_k),
                            axes.by_column, &p->walk));
  return read_output(y, extras, options, p);
}

ffi::Error read_sampled(ffi::AnyBuffer a, ffi::AnyBuffer b, const Index& index, ffi::AnyBuffer values,
                        Axes axes, Sampled* p) {
  Sizes sizes;
  JAXSPARSE_CHECK(read_sizes({a, b}, values, axes, &sizes));
  const int64_t k = sizes.features[0], n = sizes.features[1];
  const int height = last_dimension(values, 1), width = last_dimension(values);
  *p = {
      sizes.matrices,         sizes.m, int(k), int(n), height, width, axes.by_column, axes.first_tokens_last,
      axes.second_tokens_last};
  p->a = a.untyped_data(), p->b = b.untyped_data(), p->values = values.untyped_data();
  JAXSPARSE_CHECK(read_dtypes(a, b, &p->dtype, &p->values_dtype));
  const bool own = size_of(p->dtype) > 1 && dtype_of(values) == p->dtype;
  if (p->dtype != p->values_dtype || !(own || dtype_of(values) == acc_dtype(p->dtype))) {
    return invalid("a and b must have one dtype, and the result that or the dtype of its sums",
                   {{"a", a}, {"b", b}, {"values", values}});
  }
  p->values_dtype = *dtype_of(values);
  const int64_t rows = ceil_div(k, height), columns = ceil_div(n, width);
  return read_walk(index, values, p->matrices, axes.by_column ? columns : rows,
                   axes.by_column ? rows : columns, axes.by_column, &p->walk);
}

}  // namespace jaxsparse::block
