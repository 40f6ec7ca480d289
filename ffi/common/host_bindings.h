// The host routines as Python functions of NumPy arrays, which other threads may call at the same time.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "common/host_transpose.h"

namespace jaxsparse::host {

using Source = nanobind::ndarray<nanobind::ro, nanobind::ndim<2>, nanobind::device::cpu>;
using Target = nanobind::ndarray<nanobind::ndim<2>, nanobind::device::cpu>;

template <typename Array>
Strip strip(const Array& array, size_t rows, size_t columns, size_t size) {
  if (array.shape(0) != rows || array.shape(1) != columns || array.itemsize() != size || size > 8 ||
      (rows && columns > 1 && array.stride(1) != 1))
    throw nanobind::value_error("an array has the wrong shape, strides or element size");
  return {const_cast<void*>(array.data()), int64_t(rows), int64_t(columns), array.stride(0), int(size)};
}

inline void bind(nanobind::module_& module) {
  module.def("transpose", [](Source from, Target to) {
    const size_t m = from.shape(0), k = from.shape(1), size = from.itemsize();
    const Strip source = strip(from, m, k, size), target = strip(to, k, m, size);
    nanobind::gil_scoped_release released;
    transpose(source, target);
  });
}

}  // namespace jaxsparse::host
