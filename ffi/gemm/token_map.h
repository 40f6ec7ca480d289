// Describes the rows of x to TMA so that no box hangs over the last token.
//
// TMA takes several times as long to fill a row past the edge with zeros as to load a real one. So the last
// box has a map of its own, with just the rows that are left. The rest of its stage keeps whatever it held.
// That is harmless in a product, where a token's row reaches only that token's accumulators, which are never
// stored. A kernel that sums over tokens must fill the rest itself.
#pragma once

#include "common/device.h"

namespace jaxsparse {

class TokenMap {
 public:
  // Takes the arguments of make_map. Boxes must start at multiples of `box_rows`.
  cudaError_t describe(const Stack& x, int box_rows, int box_bytes = 128, bool whole_lines = false) {
    tokens_ = x.rows, box_rows_ = box_rows;
    if (x.rows >= box_rows) JAXSPARSE_TRY(make_map(&full_, x, box_rows, box_bytes, whole_lines));
    const int left = x.rows % box_rows;
    return left ? make_map(&last_, x, left, box_bytes, whole_lines) : cudaSuccess;
  }

  // Returns how many of `count` tokens from `first` on exist. A box that has none must not be loaded.
  HOST_DEVICE int rows(int first, int count) const {
    return first < tokens_ ? least(tokens_ - first, count) : 0;
  }

  // Returns the map of the box that starts at this token.
  HOST_DEVICE const CUtensorMap& at(int first) const { return tokens_ - first >= box_rows_ ? full_ : last_; }

 private:
  CUtensorMap full_, last_;
  int tokens_, box_rows_;
};

}  // namespace jaxsparse
