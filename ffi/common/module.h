// What both Python modules export.
#pragma once

#include <nanobind/nanobind.h>

#include "common/xla.h"

namespace jaxsparse {

inline void export_handlers(nanobind::module_& module, std::initializer_list<Handlers> formats) {
  nanobind::dict all;
  for (const Handlers& handlers : formats) {
    for (const auto& [name, handler] : handlers)
      all[name] = nanobind::capsule(reinterpret_cast<void*>(handler));
  }
  module.attr("handlers") = all;
  module.attr("jaxlib_version") = JAXSPARSE_JAXLIB_VERSION;  // whose headers this was compiled against
}

}  // namespace jaxsparse
