// The compressed-row CUDA kernels, all of which are portable. jaxsparse/_src/csr/plan.py chooses their plans.
#pragma once

#include "common/device.h"
#include "csr/layout.h"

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
    return lanes >= 1 && lanes <= (one_lane ? 1 : 32) && kThreads % lanes == 0 && run >= 1 &&
           run <= kMaxSpan / (kThreads / lanes) &&
           (team == 0 || (lanes == (one_lane ? 1 : kTeamLanes) && team >= lanes && 32 % team == 0));
  }
};

cudaError_t matmul(const Matmul& p, Plan plan, const Device& device, void* scratch, cudaStream_t stream);
cudaError_t matmul_teams(const Matmul& p, Plan plan, const Device& device, cudaStream_t stream);
cudaError_t sampled(const Sampled& p, Plan plan, cudaStream_t stream);
cudaError_t softmax(const Softmax& p, Plan plan, const Device& device, void* scratch, cudaStream_t stream);
cudaError_t expand(const Conversion& p, cudaStream_t stream);
cudaError_t pick(const Conversion& p, cudaStream_t stream);

}  // namespace jaxsparse::csr
