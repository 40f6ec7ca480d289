// Quantising the rows of a dense operand on a GPU. jaxsparse/_src/ops/rounding.py defines the answer.
#pragma once

#include "common/device.h"

namespace jaxsparse::quant {

// Rows are read in vectors of this many elements.
constexpr int kVector = 8;

// x[rows, k] as codes[rows, k] times scales[rows]. k is a multiple of kVector, and no dimension is zero.
struct Quantize {
  int rows, k;
  DType dtype, codes_dtype;  // bfloat16, float16 or float32, and int8 or fp8
  const void* x;
  void* codes;
  float* scales;
};

cudaError_t quantize(const Quantize& p, cudaStream_t stream);

}  // namespace jaxsparse::quant
