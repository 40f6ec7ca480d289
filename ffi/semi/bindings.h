// What the 2:4 format exports to Python from the CPU module.
#pragma once

#include "common/host_bindings.h"
#include "common/module.h"
#include "semi/cpu_kernels.h"
#include "semi/cuda_route.h"
#include "semi/handlers.h"
#include "semi/host_pack.h"

namespace jaxsparse::semi {

inline void bind_cpu(nanobind::module_& module) {
  add_handlers(module, cpu_handlers());
  module.def("semi_scratch_bytes", [](int64_t matrices, int64_t m, int64_t k, int element_size) {
    return cpu_scratch_bytes(matrices, m, k, element_size);
  });
  module.def("transpose_and_pack", [](host::Source from, uint64_t magnitude, host::Target values,
                                      host::Target meta) {
    const size_t m = from.shape(0), k = from.shape(1), size = from.itemsize(), words = (k + 15) / 16;
    const host::Strip source = host::strip(from, m, k, size), kept = host::strip(values, 8 * words, m, size),
                      codes = host::strip(meta, words, m, 2);
    nanobind::gil_scoped_release released;
    return transpose_and_pack(source, magnitude, kept, codes);
  });
  nanobind::enum_<Route>(module, "SemiRoute")
      .value("SPARSE", Route::kSparse)
      .value("UNALIGNED", Route::kUnaligned)
      .value("PADDED", Route::kPadded)
      .value("DENSE", Route::kDense)
      .value("DENSE_FOR_DTYPE", Route::kDenseForDtype);
  module.def("semi_route", choose_route);
  module.def("semi_row_multiple", row_multiple);
  module.def("semi_takes_fp8", takes_fp8);
  module.def("semi_hopper_scratch_bytes", hopper_scratch_bytes);
}

}  // namespace jaxsparse::semi
