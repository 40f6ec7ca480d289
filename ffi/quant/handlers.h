// The custom call on dense rows, which only a GPU has. x has any leading dimensions:
//   jaxsparse_rows_quantize(x) -> codes, scales
#pragma once

#include "common/xla.h"

namespace jaxsparse::quant {

Handlers cuda_handlers();

}  // namespace jaxsparse::quant
