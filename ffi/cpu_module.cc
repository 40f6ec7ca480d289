#include "common/isa.h"
#include "common/module.h"
#include "semi/cpu_kernels.h"
#include "semi/handlers.h"

NB_MODULE(_cpu, module) {
  using namespace jaxsparse;
  export_handlers(module, {semi::cpu_handlers()});
  module.def("semi_scratch_bytes", [](int64_t matrices, int64_t m, int64_t k, int element_size) {
    return semi::cpu_scratch_bytes(matrices, m, k, element_size);
  });
  constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512"};
  module.attr("isa") = kIsaNames[int(best_isa())];
}
