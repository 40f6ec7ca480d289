// What the bitmap format exports to Python from the CPU module.
#pragma once

#include "bitmap/cpu_kernels.h"
#include "bitmap/cuda_route.h"
#include "bitmap/handlers.h"
#include "bitmap/host_pack.h"
#include "common/host_bindings.h"
#include "common/module.h"

namespace jaxsparse::bitmap {

inline void bind_cpu(nanobind::module_& module) {
  add_handlers(module, cpu_handlers());
  module.def("bitmap_scratch_bytes", [](int64_t matrices, int64_t m, int64_t inputs, int element_size) {
    return cpu_scratch_bytes(matrices, m, inputs, element_size);
  });
  module.def("bitmap_pack_values",
             [](host::Source from, bool compact, host::Source words, host::Target values) {
               const host::Strip source = host::strip(from, from.shape(0), from.shape(1), from.itemsize()),
                                 bits = host::strip(words, words.shape(0), words.shape(1), 2),
                                 target = host::strip(values, 1, values.shape(1), from.itemsize());
               nanobind::gil_scoped_release released;
               if (!pack_values(source, compact, bits, target))
                 throw nanobind::value_error("the values do not match the bits");
             });
  module.def("bitmap_most_decoded_tokens", most_decoded_tokens);
}

}  // namespace jaxsparse::bitmap
