// The functions of host_algebra.h, and the sort, on NumPy arrays. A matrix is (values, indices, indptr).
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>

#include <complex>

#include "csr/bindings.h"
#include "csr/host_algebra.h"

namespace jaxsparse::csr {
namespace {

namespace nb = nanobind;

template <typename... Traits>
using Array = nb::ndarray<nb::ndim<1>, nb::c_contig, nb::device::cpu, Traits...>;
using Operand = std::tuple<Array<nb::ro>, Array<const int32_t>, Array<const int32_t>>;
using Result = std::tuple<Array<>, Array<int32_t>, Array<int32_t>>;

void require(bool condition) {
  if (!condition)
    throw nb::value_error("the lists of a matrix do not fit together, or do not suit the others");
}

bool divides(const int32_t* indptr, size_t size, size_t count) {
  return size > 0 && size <= INT32_MAX && count <= INT32_MAX && indptr[0] == 0 &&
         std::is_sorted(indptr, indptr + size) && size_t(indptr[size - 1]) <= count;
}

template <typename V>
Lists<V> read(const Operand& matrix, int columns) {
  const auto& [values, indices, indptr] = matrix;
  require(values.itemsize() == sizeof(V) && values.size() == indices.size() && columns > 0 &&
          divides(indptr.data(), indptr.size(), indices.size()));
  return {{indptr.data(), indices.data(), int(indptr.size() - 1), columns, int(indices.size())},
          static_cast<const V*>(values.data())};
}

// If the result has been `counted`, its indptr is there already.
template <typename V>
NewLists<V> write(const Result& matrix, size_t rows, bool counted) {
  const auto& [values, indices, indptr] = matrix;
  require(values.itemsize() == sizeof(V) && values.size() == indices.size() && indptr.size() == rows + 1 &&
          (!counted || divides(indptr.data(), indptr.size(), indices.size())));
  return {static_cast<V*>(values.data()), indices.data(), indptr.data()};
}

// Calls fn with a value of the matrix's type. Integers come as uint64, which wraps as every narrower one
// does.
template <typename Fn>
auto with_number(const Operand& matrix, Fn fn) {
  const auto& values = std::get<0>(matrix);
  if (values.dtype() == nb::dtype<float>()) return fn(float{});
  if (values.dtype() == nb::dtype<double>()) return fn(double{});
  return values.itemsize() == 16 ? fn(std::complex<double>{}) : fn(uint64_t{});
}

struct OneThread final : Workers {
  int64_t threads() const override { return 1; }
  void run(int64_t count, Task task, const void* context) override {
    for (int64_t i = 0; i < count; ++i) task(context, i);
  }
};

void sort(Array<const int32_t> rows, Array<const int32_t> columns, Array<int32_t> order,
          Array<int32_t> indptr) {
  require(rows.size() == columns.size() && rows.size() == order.size() && rows.size() <= INT32_MAX &&
          indptr.size() > 0);
  OneThread workers;
  sort_entries(rows.data(), columns.data(), rows.size(), indptr.size() - 1, order.data(), indptr.data(),
               workers);
}

void add(const Operand& first, const Operand& second, const Result& sum) {
  with_number(first, [&](auto number) {
    using V = decltype(number);
    const Lists<V> a = read<V>(first, INT32_MAX), b = read<V>(second, INT32_MAX);
    require(a.rows == b.rows && std::get<1>(sum).size() >= size_t(a.nse) + b.nse &&
            std::get<1>(sum).size() <= INT32_MAX);
    add_lists(a, b, write<V>(sum, a.rows, false));
  });
}

bool count(const Operand& first, const Operand& second, int columns, Array<int32_t> indptr) {
  return with_number(first, [&](auto number) {
    const Rows b = read<decltype(number)>(second, columns), a = read<decltype(number)>(first, b.rows);
    require(indptr.size() == size_t(a.rows) + 1);
    return count_product(a, b, indptr.data());
  });
}

void multiply(const Operand& first, const Operand& second, int columns, const Result& product, int begin,
              int end) {
  with_number(first, [&](auto number) {
    using V = decltype(number);
    const Lists<V> b = read<V>(second, columns), a = read<V>(first, b.rows);
    require(begin >= 0 && end <= a.rows);
    multiply_lists(a, b, write<V>(product, a.rows, true), begin, end);
  });
}

void take(const Operand& matrix, Array<const int32_t> picked, const Result& rows) {
  with_number(matrix, [&](auto number) {
    using V = decltype(number);
    const Lists<V> from = read<V>(matrix, INT32_MAX);
    copy_rows(from, picked.data(), picked.size(), write<V>(rows, picked.size(), true));
  });
}

}  // namespace

void bind_host(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> released;
  module.def("csr_sort", sort, released).def("csr_add", add, released).def("csr_take_rows", take, released);
  module.def("csr_count_product", count, released).def("csr_multiply", multiply, released);
}

}  // namespace jaxsparse::csr
