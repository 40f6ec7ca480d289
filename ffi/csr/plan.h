// How the CSR CUDA kernels divide a job. jaxsparse/_src/formats/csr/plan.py chooses.
#pragma once

#include "common/types.h"

namespace jaxsparse::csr {

constexpr int kThreads = 256, kMaxPathTile = 4096, kSubwarpLanes = 8;

// A block takes one merge-path tile, and its threads work in groups.
struct Plan {
  int lanes;  // in a group, which takes up to 16 bytes of tokens for each. One in a softmax, or for one
              // token.
  int items_per_thread;  // the steps for each group; an odd number avoids bank conflicts
  // If this is not zero, an SpMM has no merge-path. A subwarp of this many threads takes each row that gives
  // none of its groups over `items_per_thread` entries. With several tokens a group then has kSubwarpLanes.
  int subwarp = 0;

  HOST_DEVICE int path_tile() const { return kThreads / lanes * items_per_thread; }

  bool valid(bool one_lane) const {
    if (items_per_thread < 1 || items_per_thread > kMaxPathTile) return false;
    if (subwarp) return lanes == (one_lane ? 1 : kSubwarpLanes) && subwarp >= lanes && 32 % subwarp == 0;
    return lanes >= 1 && lanes <= (one_lane ? 1 : 32) && kThreads % lanes == 0 && path_tile() <= kMaxPathTile;
  }
};

}  // namespace jaxsparse::csr
