add_sources(
  CUDA cuda_handlers.cc
  PORTABLE_KERNELS quantize_sm80.cu
)
