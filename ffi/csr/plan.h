// How the compressed-row CUDA kernels divide a job. jaxsparse/_src/csr/plan.py chooses.
#pragma once

#include "common/types.h"

namespace jaxsparse::csr {

constexpr int kThreads = 256, kMaxSpan = 4096, kTeamLanes = 8;

// A block takes a span, and its threads work in groups.
struct Plan {
  int lanes;  // in a group, which takes up to 16 bytes of tokens for each. One in a softmax, or for one
              // token.
  int run;    // the steps for each group. An odd number keeps groups on different banks of shared memory.
  // If this is not zero, a product has no spans: so many threads take each row that gives none of their
  // groups over `run` entries. With several tokens a group then has kTeamLanes.
  int team = 0;

  HOST_DEVICE int span() const { return kThreads / lanes * run; }

  bool valid(bool one_lane) const {
    if (run < 1 || run > kMaxSpan) return false;
    if (team) return lanes == (one_lane ? 1 : kTeamLanes) && team >= lanes && 32 % team == 0;
    return lanes >= 1 && lanes <= (one_lane ? 1 : 32) && kThreads % lanes == 0 && span() <= kMaxSpan;
  }
};

}  // namespace jaxsparse::csr
