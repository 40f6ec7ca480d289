// What the block format exports to Python from the CPU module.
#pragma once

#include "block/cpu_kernels.h"
#include "block/cuda_route.h"
#include "block/handlers.h"
#include "common/module.h"

namespace jaxsparse::block {

inline void bind_cpu(nanobind::module_& module) {
  add_handlers(module, cpu_handlers());
  module.def("block_copy_bytes",
             [](int64_t matrices, int64_t m, int64_t features, int element_size, bool sampled) {
               return cpu_copy_bytes(matrices, m, features, element_size, sampled);
             });
  module.def("block_cuda_scratch_bytes",
             [](int64_t matrices, int64_t n) { return cuda_scratch_bytes(matrices, n); });
  module.def("block_suits_tensor_cores", suits_tensor_cores);
  module.def("block_suits_hopper", suits_hopper);
  module.def("block_keeps_tokens_last", keeps_tokens_last);
}

}  // namespace jaxsparse::block
