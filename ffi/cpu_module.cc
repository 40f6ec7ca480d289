#include "bitmap/bindings.h"
#include "block/bindings.h"
#include "common/host_bindings.h"
#include "common/isa.h"
#include "csr/bindings.h"
#include "gemm/ragged_sizes.h"
#include "semi/bindings.h"

NB_MODULE(_cpu, module) {
  using namespace jaxsparse;
  start_module(module);
  for (const auto bind : {host::bind, semi::bind_cpu, block::bind_cpu, csr::bind_cpu, bitmap::bind_cpu})
    bind(module);
  module.def("ragged_scratch_bytes", ragged_scratch_bytes);
  module.attr("most_groups") = kMostGroups;
  constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512"};
  module.attr("isa") = kIsaNames[int(best_isa())];
}
