// Orders the values of a weight [out, in], as files hold it, as a bitmap matrix [in, out] stores them.
#pragma once

#include "common/host_transpose.h"

namespace jaxsparse::bitmap {

// `words[out, ceil(in / 16)]` says which entries are stored, and starts at the edge of a strip. `values` is
// one row, with a place for each bit. `from` holds all entries of each output, or if it is `compact`, one row
// with just the stored ones. Returns false, and writes nothing, if these sizes disagree.
bool pack_values(const host::Strip& from, bool compact, const host::Strip& words, const host::Strip& values);

}  // namespace jaxsparse::bitmap
