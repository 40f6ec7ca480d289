// The sample of a 2:4 pattern by which kernels notice a broken column. Loading it and judging it are separate
// steps, so that the main loop can run between them.
#pragma once

#include "common/elements.cuh"
#include "semi/layout.h"

namespace jaxsparse::semi {

// A thread's sample of Count neighbouring columns.
template <int Count, bool Aligned>
class ColumnSample {
 public:
  template <typename Job>
  DEVICE ColumnSample(const Job& p, int matrix, int feature) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rows_[i] = load<Count, Aligned>(p.meta + p.sample_offset(matrix, i) + feature, p.n - feature);
  }

  // A bit for each column that is broken, or lies past the edge.
  DEVICE unsigned broken() const {
    unsigned bits = 0;
#pragma unroll
    for (int j = 0; j < Count; ++j) bits |= !(is_valid(rows_[0].at[j]) & is_valid(rows_[1].at[j])) << j;
    return bits;
  }

 private:
  Vector<uint16_t, Count> rows_[2];
};

// A warp's sample of the 16 columns of a tensor-core fragment, with one word in each lane.
class FragmentSample {
 public:
  FragmentSample() = default;

  DEVICE FragmentSample(const Matmul& p, int matrix, int first_feature) {
    const int lane = threadIdx.x % 32, feature = min(first_feature + lane % 16, p.n - 1);
    word_ = p.meta[p.sample_offset(matrix, lane / 16) + feature];
  }

  // A bit for each column that is broken. The whole warp must call it.
  DEVICE unsigned broken() const {
    const unsigned lanes = __ballot_sync(~0u, !is_valid(word_));
    return (lanes | lanes >> 16) & 0xFFFF;
  }

 private:
  uint16_t word_;
};

}  // namespace jaxsparse::semi
