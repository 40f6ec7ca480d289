#include "common/host_transpose.h"

namespace jaxsparse::host {

void transpose(const Strip& from, const Strip& to) {
  with_elements(from.size, [&](auto bits) {
    using E = decltype(bits);
    for_each_tile(from, [&](int64_t top, int64_t left, int height, int width) {
      E tile[kColumns][kRows];
      for (int i = 0; i < height; ++i) {
        const E* const row = at<E>(from, top + i, left);
        for (int j = 0; j < width; ++j) tile[j][i] = row[j];
      }
      flush(tile, width, height, to, left, top);
      return true;
    });
  });
}

}  // namespace jaxsparse::host
