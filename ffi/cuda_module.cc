#include <nanobind/stl/string.h>

#include "attention/handlers.h"
#include "block/handlers.h"
#include "common/device.h"
#include "common/module.h"
#include "csr/handlers.h"
#include "rows/handlers.h"
#include "semi/handlers.h"

NB_MODULE(_cuda, module) {
  using namespace jaxsparse;
  export_handlers(module, {semi::cuda_handlers(), block::cuda_handlers(), csr::cuda_handlers(),
                           rows::cuda_handlers(), attention::cuda_handlers()});
  module.def("attention_scratch_bytes", attention::scratch_bytes);
  module.def("device_problem", device_problem);
}
