// The attention custom calls, which only a GPU has. layout.h gives the shapes.
//   jaxsparse_attention_forward(q, k, v, tiles, bits) -> result, lse, scratch
//   jaxsparse_attention_backward(q, k, v, tiles, bits, cotangent, lse, deltas) -> three gradients,
//   scratch
#pragma once

#include "common/xla.h"

namespace jaxsparse::attention {

Handlers cuda_handlers();

// Returns the bytes of scratch that either call needs, or 0 if the sizes are past its limits.
int64_t scratch_bytes(bool backward, int batch, int queries, int keys, int heads, int kv_heads, int head_dim,
                      int mask_batch, int mask_heads, int multiprocessors);

}  // namespace jaxsparse::attention
