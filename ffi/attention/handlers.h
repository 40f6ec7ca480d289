// The attention custom calls, which only a GPU has. layout.h gives the shapes.
//   jaxsparse_attention_forward(q, k, v, ...) -> result, lse, scratch
//   jaxsparse_attention_decode(q, k, v, ...) -> result, lse, scratch
//   jaxsparse_attention_backward(q, k, v, cotangent, lse, deltas, ...) -> three gradients, scratch
//   jaxsparse_attention_bias_gradient(q, k, v, cotangent, lse, deltas, ...) -> that gradient
// The attribute `given` has a bit for each optional operand that follows, in this order:
//   tiles, bits, reach, query_labels, key_labels, offset, key_lengths, bias, slopes, seeds
#pragma once

#include "common/xla.h"

namespace jaxsparse::attention {

Handlers cuda_handlers();

// Returns the bytes of scratch that the forward or the backward call needs, or 0 if the sizes are past its
// limits. `dim` is the larger count of features. The last two of the mask are the most that any of its
// operands has.
int64_t scratch_bytes(bool backward, int batch, int queries, int keys, int heads, int kv_heads, int dim,
                      int mask_batch, int mask_heads, int multiprocessors);

// The same for decoding, or 0 if that does not take these sizes. It takes no dropout either.
int64_t decoding_scratch_bytes(int batch, int queries, int keys, int heads, int kv_heads, int dim,
                               int multiprocessors);

}  // namespace jaxsparse::attention
