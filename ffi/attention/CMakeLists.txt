add_sources(
  CUDA cuda_handlers.cc
  PORTABLE_KERNELS combine_sm80.cu decode_sm80.cu portable_sm80.cu repair_sm80.cu schedule_sm80.cu
  HOPPER_KERNELS backward_sm90.cu forward_sm90.cu
)
