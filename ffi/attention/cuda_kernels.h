// The attention kernels for a GPU.
#pragma once

#include "attention/schedule.h"
#include "common/device.h"

namespace jaxsparse::attention {

// Lists the steps and the tasks.
cudaError_t schedule(const Scheduled& p, cudaStream_t stream);

// Each of these runs the tasks.
cudaError_t run_portable(const Scheduled& p, cudaStream_t stream);
cudaError_t run_forward_sm90(const Scheduled& p, const Device& device, cudaStream_t stream);
cudaError_t run_backward_sm90(const Scheduled& p, const Device& device, cudaStream_t stream);

// Combines the results of the lines that were split.
cudaError_t combine(const Scheduled& p, cudaStream_t stream);

// A whole pass.
inline cudaError_t run(const Scheduled& p, const Device& device, cudaStream_t stream) {
  JAXSPARSE_TRY(schedule(p, stream));
  JAXSPARSE_TRY(!device.hopper             ? run_portable(p, stream)
                : p.pass == Pass::kForward ? run_forward_sm90(p, device, stream)
                                           : run_backward_sm90(p, device, stream));
  return p.slots ? combine(p, stream) : cudaSuccess;
}

}  // namespace jaxsparse::attention
