// What the kernels of the product share: the types that they are compiled for, and how they finish sums.
#pragma once

#include "csr/merge_path.cuh"
#include "csr/slice.cuh"

namespace jaxsparse::csr {

// NaN passes.
DEVICE float activated(bool relu, float sum) { return relu ? ptx::max_or_nan(sum, 0) : sum; }
DEVICE double activated(bool relu, double sum) { return relu && sum < 0 ? 0 : sum; }

template <typename Y, typename S, int Count>
DEVICE Vector<Y, Count> finished(bool relu, const Vector<S, Count>& acc) {
  if (!relu) return rounded<Y>(acc);
  Vector<S, Count> results;
#pragma unroll
  for (int i = 0; i < Count; ++i) results.at[i] = activated(true, acc.at[i]);
  return rounded<Y>(results);
}

// Calls fn with values of the operands' type, the result's type and the slice, which has one token only if
// the job has.
template <typename Fn>
cudaError_t with_spmm(const Spmm& p, Fn fn) {
  return with_float(p.dtype, [&](auto type) {
    using T = decltype(type);
    const auto into = [&](auto result_type) {
      if (p.m == 1) return fn(type, result_type, Slice<1, false>());
      return with_slice<T>(p.m, {p.x, p.result}, [&](auto slice) { return fn(type, result_type, slice); });
    };
    return p.result_dtype == p.dtype ? into(T{}) : into(AccType<T>{});
  });
}

}  // namespace jaxsparse::csr
