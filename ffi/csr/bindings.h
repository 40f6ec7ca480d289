// What the CSR format exports to Python from the CPU module.
#pragma once

#include "common/module.h"
#include "csr/cpu_kernels.h"
#include "csr/handlers.h"
#include "csr/plan.h"

namespace jaxsparse::csr {

void bind_host(nanobind::module_& module);

inline void bind_cpu(nanobind::module_& module) {
  bind_host(module);
  add_handlers(module, cpu_handlers());
  module.attr("csr_path_tile") = kCpuPathTile;
  module.def("csr_scratch_bytes", [](int matrices, int rows, int columns, int nse, int m, int element_size,
                                     bool sampled) {
    const DType dtype = element_size == 2 ? DType::kF16 : element_size == 4 ? DType::kF32 : DType::kF64;
    const Job job = {{nullptr, nullptr, rows, columns, nse}, matrices, {}, dtype};
    return sampled ? cpu_scratch_bytes(Sddmm{job, m}) : cpu_scratch_bytes(Spmm{job, m});
  });
  module.def("csr_gpu_takes",
             [](int lanes, int items_per_thread, int subwarp, bool one_lane) {  // for tests with no GPU
               return Plan{lanes, items_per_thread, subwarp}.valid(one_lane);
             });
}

}  // namespace jaxsparse::csr
