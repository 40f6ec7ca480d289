// Sends 16-bit results from shared memory to y, without touching the rows of another group.
#pragma once

#include "common/ptx_sm90.cuh"

namespace jaxsparse {

// Whether another group has rows in a tile of so many tokens. Other tiles keep the code below out of their
// way.
DEVICE bool meets_other_group(const Extent& y, RowTile at, int tokens) {
  return at.token < at.begin || (at.end < at.token + tokens && at.end != y.tokens);
}

// A whole warp calls this for a swizzled box of 16 tokens by 64 features, whose corner is `at`. It returns
// whether TMA may store the box, which it clips at the edges of y. A box that holds the edge of a group goes
// through the warp's registers instead, before this returns.
template <bool MayMeetOthers>
DEVICE bool leave_to_tma(const Output& out, const Extent& y, RowTile at, uint32_t box) {
  if (!MayMeetOthers || !meets_other_group(y, at, 16)) return at.token < at.end;
  if (at.token >= at.end || at.token + 16 <= at.begin) return false;
  const int lane = ptx::thread_here() % 32, feature = at.feature + lane % 8 * 8;
#pragma unroll 1
  for (int row = lane / 8; row < 16; row += 4) {
    const int token = at.token + row;
    if (token < at.begin || token >= at.end || feature >= y.features) continue;
    using Piece = Vector<uint32_t, 4>;
    *reinterpret_cast<Piece*>(static_cast<uint16_t*>(out.y) + y.offset({at.plane, token, feature})) =
        ptx::load_shared<Piece>(box + ptx::swizzle(row * 128 + lane % 8 * 16));
  }
  __syncwarp();
  return false;
}

}  // namespace jaxsparse
