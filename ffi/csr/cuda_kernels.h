// The CSR CUDA kernels, all of which are portable.
#pragma once

#include "common/device.h"
#include "csr/layout.h"
#include "csr/plan.h"

namespace jaxsparse::csr {

cudaError_t spmm(const Spmm& p, Plan plan, const Device& device, void* scratch, cudaStream_t stream);
cudaError_t spmm_subwarp(const Spmm& p, Plan plan, const Device& device, cudaStream_t stream);
cudaError_t spmm_extremes(const Spmm& p, Plan plan, const Device& device, void* scratch, cudaStream_t stream);
cudaError_t sddmm(const Sddmm& p, Plan plan, cudaStream_t stream);
cudaError_t softmax(const Softmax& p, Plan plan, const Device& device, void* scratch, cudaStream_t stream);
cudaError_t expand(const Conversion& p, cudaStream_t stream);
cudaError_t pick(const Conversion& p, cudaStream_t stream);

}  // namespace jaxsparse::csr
