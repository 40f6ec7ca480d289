// Programmatic dependent launch, for kernels that also run before Hopper.
#pragma once

#include "common/device.h"
#include "common/ptx_sm90.cuh"

namespace jaxsparse {

// On Hopper a kernel and its fixup are launched `early` (programmatic dependent launch), which hides some of
// the cost. Each calls this before it touches global memory. The first then lets the second start, which may
// so read operands before its own call. In a longer chain, all but the last count as first.
DEVICE void wait_for_prior_kernel([[maybe_unused]] bool first) {
#if __CUDA_ARCH__ >= 900
  ptx::wait_for_prerequisite();
  if (first) ptx::launch_dependents();
#endif
}

inline Launch early(const Device& device, Launch config) { return config.early = device.hopper, config; }

}  // namespace jaxsparse
