// Packs 2:4 weights on the host, without XLA.
#pragma once

#include "common/host_transpose.h"

namespace jaxsparse::semi {

// Packs each row of `from` into a column of 2:4 `values` and `meta`, as SemiSparse.from_dense would. An
// element is zero if it has none of the bits of `magnitude`. Returns the count of those that are not, or -1
// as soon as a group holds three.
int64_t transpose_and_pack(const host::Strip& from, uint64_t magnitude, const host::Strip& values,
                           const host::Strip& meta);

}  // namespace jaxsparse::semi
