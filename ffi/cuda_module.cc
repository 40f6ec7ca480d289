#include <nanobind/stl/string.h>

#include "attention/handlers.h"
#include "bitmap/handlers.h"
#include "block/handlers.h"
#include "common/device.h"
#include "common/module.h"
#include "csr/handlers.h"
#include "quant/handlers.h"
#include "semi/handlers.h"

NB_MODULE(_cuda, module) {
  using namespace jaxsparse;
  start_module(module);
  for (const auto handlers : {semi::cuda_handlers, block::cuda_handlers, csr::cuda_handlers,
                              bitmap::cuda_handlers, quant::cuda_handlers, attention::cuda_handlers})
    add_handlers(module, handlers());
  module.def("attention_scratch_bytes", attention::scratch_bytes);
  module.def("attention_decoding_scratch_bytes", attention::decoding_scratch_bytes);
  module.attr("toolkit") = nanobind::make_tuple(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  module.def("device_problem", device_problem);
}
