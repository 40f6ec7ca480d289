// What both Python modules export.
#pragma once

#include <nanobind/nanobind.h>

#include "common/xla.h"

namespace jaxsparse {

inline void start_module(nanobind::module_& module) {
  module.attr("handlers") = nanobind::dict();
  module.attr("jaxlib_version") = JAXSPARSE_JAXLIB_VERSION;  // whose headers this was compiled against
}

inline void add_handlers(nanobind::module_& module, const Handlers& handlers) {
  for (const auto& [name, handler] : handlers)
    module.attr("handlers")[name] = nanobind::capsule(reinterpret_cast<void*>(handler));
}

}  // namespace jaxsparse
