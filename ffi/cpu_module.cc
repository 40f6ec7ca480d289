#include "block/cpu_kernels.h"
#include "block/handlers.h"
#include "common/isa.h"
#include "common/module.h"
#include "csr/cpu_kernels.h"
#include "csr/handlers.h"
#include "csr/plan.h"
#include "host/bindings.h"
#include "semi/cpu_kernels.h"
#include "semi/handlers.h"

NB_MODULE(_cpu, module) {
  using namespace jaxsparse;
  export_handlers(module, {semi::cpu_handlers(), block::cpu_handlers(), csr::cpu_handlers()});
  host::export_routines(module);
  module.def("semi_scratch_bytes", [](int64_t matrices, int64_t m, int64_t k, int element_size) {
    return semi::cpu_scratch_bytes(matrices, m, k, element_size);
  });
  module.def("block_copy_bytes",
             [](int64_t matrices, int64_t m, int64_t features, int element_size, bool sampled) {
               return block::cpu_copy_bytes(matrices, m, features, element_size, sampled);
             });
  module.attr("csr_span") = csr::kCpuSpan;
  module.def("csr_scratch_bytes", [](int matrices, int rows, int columns, int nse, int m, int element_size,
                                     bool sampled) {
    const DType dtype = element_size == 2 ? DType::kF16 : element_size == 4 ? DType::kF32 : DType::kF64;
    const csr::Job job = {{nullptr, nullptr, rows, columns, nse}, matrices, {}, dtype};
    return sampled ? csr::cpu_scratch_bytes(csr::Sampled{job, m})
                   : csr::cpu_scratch_bytes(csr::Matmul{job, m});
  });
  module.def("csr_gpu_takes", [](int lanes, int run, int team, bool one_lane) {  // for tests with no GPU
    return csr::Plan{lanes, run, team}.valid(one_lane);
  });
  constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512"};
  module.attr("isa") = kIsaNames[int(best_isa())];
}
