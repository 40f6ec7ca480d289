add_sources(
  PORTABLE_KERNELS ragged_sm80.cu
)
