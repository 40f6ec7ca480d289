// The attention kernels for a GPU.
#pragma once

#include <vector>

#include "attention/decoding.h"
#include "attention/schedule.h"
#include "common/device.h"

namespace jaxsparse::attention {

// Lists the steps and the tasks.
cudaError_t schedule(const Scheduled& p, const Device& device, cudaStream_t stream);

// Each of these runs the tasks.
cudaError_t run_portable(const Scheduled& p, cudaStream_t stream);
cudaError_t run_forward_sm90(const Scheduled& p, const Device& device, cudaStream_t stream);
cudaError_t run_backward_sm90(const Scheduled& p, const Device& device, cudaStream_t stream);

// Combines the results of the lines that were split.
cudaError_t combine(const Scheduled& p, cudaStream_t stream);

// Works out again the rows that are not finite, in case only masked tokens have made them so.
cudaError_t repair(const Scheduled& p, const Device& device, cudaStream_t stream);

// A whole pass.
inline cudaError_t run(const Scheduled& p, const Device& device, cudaStream_t stream) {
  JAXSPARSE_TRY(schedule(p, device, stream));
  JAXSPARSE_TRY(!device.hopper             ? run_portable(p, stream)
                : p.pass == Pass::kForward ? run_forward_sm90(p, device, stream)
                                           : run_backward_sm90(p, device, stream));
  if (p.slots) JAXSPARSE_TRY(combine(p, stream));
  return repair(p, device, stream);
}

inline std::vector<Pass> backward_passes(const Attention& p) {
  if (p.padded_dim() < kMostHeadDim) return {Pass::kQueries, Pass::kKeysAndValues};
  return {Pass::kQueries, Pass::kKeys, Pass::kValues};
}

// Writes float32 [planes of the bias, queries, keys], summed over the items and heads that share each plane.
cudaError_t bias_gradient(const Attention& p, cudaStream_t stream);

// The forward pass for a few queries.
cudaError_t decode(const Decoding& p, const Device& device, cudaStream_t stream);

}  // namespace jaxsparse::attention
