add_sources(
  CPU cpu_handlers.cc handlers.cc host_bindings.cc sort_cpu.cc
  CPU_KERNELS extremes_cpu.cc sddmm_cpu.cc softmax_cpu.cc spmm_cpu.cc
  CUDA cuda_handlers.cc handlers.cc
  PORTABLE_KERNELS convert_sm80.cu extremes_sm80.cu sddmm_sm80.cu softmax_sm80.cu spmm_merge_path_sm80.cu
    spmm_subwarp_sm80.cu
)
