// Brings the numbers that an epilogue will need into L1, since a late trip to memory would show in a short
// kernel.
#pragma once

#include "common/ptx_sm90.cuh"

namespace jaxsparse {

// Each thread asks for one feature's scale and bias.
DEVICE void prefetch_numbers(const Output& out, int matrix, int feature, int n) {
  if (feature >= n) return;
  if (out.scale) ptx::prefetch_near(out.scale + int64_t{matrix} * n + feature);
  if (out.bias)
    ptx::prefetch_near(static_cast<const char*>(out.bias) + int64_t{feature} * size_of(out.bias_dtype));
}

}  // namespace jaxsparse
