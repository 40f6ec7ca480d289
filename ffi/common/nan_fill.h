// How the CPU handlers answer for a broken pattern.
#pragma once

#include <cstring>

#include "common/types.h"

namespace jaxsparse {

// A float whose bits are all set is NaN, whatever its size.
inline void fill_nan(void* data, int element_size, int64_t offset, int64_t count) {
  std::memset(static_cast<char*>(data) + offset * element_size, 0xFF, count * element_size);
}

// Whether a list's indptr has broken ends, or one of a sample of its indices is not below `bound`.
inline bool is_broken_list(const int32_t* indptr, const int32_t* indices, int lines, int capacity,
                           uint32_t bound) {
  constexpr int kSamples = 64;
  if (has_broken_ends(indptr, lines, capacity)) return true;
  const int64_t count = indices ? indptr[lines] : 0;
  for (int64_t i = 0; i < count; i += ceil_div(count, kSamples)) {
    if (uint32_t(indices[i]) >= bound) return true;
  }
  return false;
}

}  // namespace jaxsparse
