#include "block/cpu_kernels.h"
#include "block/handlers.h"
#include "common/isa.h"
#include "common/module.h"
#include "semi/cpu_kernels.h"
#include "semi/handlers.h"

NB_MODULE(_cpu, module) {
  using namespace jaxsparse;
  export_handlers(module, {semi::cpu_handlers(), block::cpu_handlers()});
  module.def("semi_scratch_bytes", [](int64_t matrices, int64_t m, int64_t k, int element_size) {
    return semi::cpu_scratch_bytes(matrices, m, k, element_size);
  });
  module.def("block_copy_bytes",
             [](int64_t matrices, int64_t m, int64_t features, int element_size, bool sampled) {
               return block::cpu_copy_bytes(matrices, m, features, element_size, sampled);
             });
  constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512"};
  module.attr("isa") = kIsaNames[int(best_isa())];
}
