// The fused activations. All of them pass NaN on.
#pragma once

#include <cmath>

#include "common/types.h"

namespace jaxsparse {

HOST_DEVICE double times_sigmoid(double x, double of) { return x / (1 + exp(-of)); }

HOST_DEVICE float times_sigmoid(float x, float of) {
#ifdef __CUDA_ARCH__
  return __fdividef(x, 1 + __expf(-of));
#else
  return x / (1 + expf(-of));
#endif
}

HOST_DEVICE double error_function(double x) { return erf(x); }
HOST_DEVICE float error_function(float x) { return erff(x); }

// Decides once for all of x, so that a kernel's unrolled epilogue has no branch per element.
template <typename Real, int Count>
HOST_DEVICE void activate(Activation activation, Real (&x)[Count]) {
  const auto each = [&](auto fn) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int i = 0; i < Count; ++i) x[i] = fn(x[i]);
  };
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return each([](Real v) { return v < 0 ? Real(0) : v; });
    case Activation::kGelu:  // (1 + tanh(u)) / 2 = sigmoid(2u), with u = sqrt(2 / pi) (v + 0.044715 v^3)
      return each([](Real v) {
        return times_sigmoid(v, Real(1.5957691216057308) * v * (1 + Real(0.044715) * v * v));
      });
    case Activation::kGeluExact:
      return each([](Real v) { return Real(0.5) * v * (1 + error_function(v * Real(0.7071067811865476))); });
    case Activation::kSilu:
      return each([](Real v) { return times_sigmoid(v, v); });
  }
}

}  // namespace jaxsparse
