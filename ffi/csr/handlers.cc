#include "csr/handlers.h"

#include <algorithm>

namespace jaxsparse::csr {
namespace {

bool has_shape(const In& buffer, std::initializer_list<int64_t> shape) {
  const auto own = buffer.dimensions();
  return std::equal(own.begin(), own.end(), shape.begin(), shape.end()) &&
         std::all_of(own.begin(), own.end(), [](int64_t size) { return size > 0 && size <= kMaxDimension; });
}

const std::string kSizes = ", with every size from 1 to " + std::to_string(kMaxDimension);

// The shape of `result` has been checked, and starts with the matrices.
ffi::Error read_job(const In& operand, const In& indptr, const In* indices, int64_t columns, int64_t nse,
                    const In& result, Job* p) {
  const int64_t patterns = last_dimension(indptr, 1), rows = last_dimension(indptr) - 1;
  const int64_t matrices = last_dimension(result, result.dimensions().size() - 1);
  if (indptr.element_type() != ffi::S32 || !has_shape(indptr, {patterns, rows + 1}) || rows < 1 ||
      matrices % patterns ||
      (indices && (indices->element_type() != ffi::S32 || !has_shape(*indices, {patterns, nse})))) {
    return invalid(
        "a pattern is int32 indptr[patterns, rows + 1] and indices[patterns, nse], and the patterns "
        "must divide the matrices" +
            kSizes,
        {{"indptr", indptr}, {"indices", indices ? *indices : indptr}, {"result", result}});
  }
  const auto dtype = dtype_of(operand);
  if (!dtype || size_of(*dtype) == 1 || dtype == DType::kI32 || !suits(*dtype, result)) {
    return invalid(
        "the operands must be floats of 16 bits or more, and the result have their dtype or that of their "
        "sums",
        {{"operand", operand}, {"result", result}});
  }
  const auto data = [](const In* buffer) { return static_cast<const int32_t*>(buffer->untyped_data()); };
  *p = {{data(&indptr), data(indices ? indices : &indptr), int(rows), int(columns), int(nse)},
        int(matrices),
        Divisor(matrices / patterns),
        *dtype,
        *dtype_of(result),
        result.untyped_data()};
  return ffi::Error::Success();
}

}  // namespace

ffi::Error read_spmm(In x, In values, In indptr, In indices, In y, bool relu, Spmm* p) {
  const int64_t matrices = last_dimension(x, 2), columns = last_dimension(x, 1), m = last_dimension(x);
  const int64_t sets = last_dimension(values, 1), nse = last_dimension(values);
  if (!has_shape(x, {matrices, columns, m}) || !has_shape(values, {sets, nse}) || matrices % sets ||
      !has_shape(y, {matrices, last_dimension(indptr) - 1, m}) || x.element_type() != values.element_type()) {
    return invalid(
        "expected x[matrices, columns, m] and values[a divisor of matrices, nse] of one dtype, and "
        "y[matrices, rows, m]" +
            kSizes,
        {{"x", x}, {"values", values}, {"indptr", indptr}, {"y", y}});
  }
  p->m = m, p->x = x.untyped_data(), p->values = values.untyped_data(), p->relu = relu;
  p->value_sharers = Divisor(matrices / sets);
  return read_job(x, indptr, &indices, columns, nse, y, p);
}

ffi::Error read_sddmm(In a, In b, In indptr, In indices, In values, Sddmm* p) {
  const int64_t matrices = last_dimension(b, 2), columns = last_dimension(b, 1), m = last_dimension(b);
  const int64_t planes = last_dimension(values, 1), nse = last_dimension(values);
  if (!has_shape(a, {matrices, last_dimension(indptr) - 1, m}) || !has_shape(b, {matrices, columns, m}) ||
      !has_shape(values, {matrices, planes, nse}) || planes > 64 || a.element_type() != b.element_type()) {
    return invalid(
        "expected a[matrices, rows, m] and b[matrices, columns, m] of one dtype, and "
        "values[matrices, up to 64 planes, nse]" +
            kSizes,
        {{"a", a}, {"b", b}, {"indptr", indptr}, {"values", values}});
  }
  p->m = m, p->planes = planes, p->a = a.untyped_data(), p->b = b.untyped_data();
  return read_job(a, indptr, &indices, columns, nse, values, p);
}

ffi::Error read_softmax(In values, In indptr, In result, bool totals, Softmax* p) {
  const int64_t matrices = last_dimension(values, 1), nse = last_dimension(values);
  if (!has_shape(values, {matrices, nse}) || !has_shape(result, {matrices, nse}))
    return invalid("values and the result must be [matrices, nse]" + kSizes,
                   {{"values", values}, {"result", result}});
  p->totals = totals, p->values = values.untyped_data();
  return read_job(values, indptr, nullptr, 1, nse, result, p);
}

ffi::Error read_conversion(In values, In dense, In indptr, In indices, bool expands, Conversion* p) {
  const int64_t matrices = last_dimension(values, 1), nse = last_dimension(values),
                columns = last_dimension(dense);
  if (!has_shape(values, {matrices, nse}) ||
      !has_shape(dense, {matrices, last_dimension(indptr) - 1, columns}) ||
      values.element_type() != dense.element_type()) {
    return invalid("expected values[matrices, nse] and dense[matrices, rows, columns] of one dtype" + kSizes,
                   {{"values", values}, {"dense", dense}, {"indptr", indptr}});
  }
  p->source = (expands ? values : dense).untyped_data();
  return read_job(values, indptr, &indices, columns, nse, expands ? dense : values, p);
}

ffi::Error check_numbers(In numbers, In like, const Job& p) {
  const auto shape = numbers.dimensions(), wanted = like.dimensions();
  if (size_of(p.dtype) >= 4 && numbers.element_type() == ffi::S32 &&
      std::equal(shape.begin(), shape.end(), wanted.begin(), wanted.end()))
    return ffi::Error::Success();
  return invalid(
      "extremes need float32 or float64, and the int32 number of an entry for each element of another array",
      {{"numbers", numbers}, {"the other", like}});
}

ffi::Error check_sort(In rows, In columns, In order, In indptr) {
  const int64_t matrices = last_dimension(rows, 1), nse = last_dimension(rows);
  bool good = indptr.element_type() == ffi::S32 && has_shape(indptr, {matrices, last_dimension(indptr)});
  for (const In& buffer : {rows, columns, order})
    good &= buffer.element_type() == ffi::S32 && has_shape(buffer, {matrices, nse});
  if (good) return ffi::Error::Success();
  return invalid(
      "expected int32 rows, columns and order[matrices, nse], and indptr[matrices, rows + 1]" + kSizes,
      {{"rows", rows}, {"columns", columns}, {"order", order}, {"indptr", indptr}});
}

}  // namespace jaxsparse::csr
