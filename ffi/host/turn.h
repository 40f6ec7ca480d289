// Turns rows of a weight [out, in], as files hold it, into columns of the leaves that kernels read. Loading
// calls these directly, so that it waits for no compiler.
#pragma once

#include <cstdint>

namespace jaxsparse::host {

// Rows of elements that are `size` bytes each, `stride` elements apart.
struct Strip {
  void* data;
  int64_t rows, columns, stride;
  int size;
};

// to[j, i] = from[i, j]
void turn(const Strip& from, const Strip& to);

// Packs each row of `from` into a column of 2:4 `values` and `meta`, as SemiSparse.from_dense would. An
// element is zero if it has none of the bits of `magnitude`. Returns the count of those that are not, or -1
// as soon as a group holds three.
int64_t turn_and_pack(const Strip& from, uint64_t magnitude, const Strip& values, const Strip& meta);

}  // namespace jaxsparse::host
