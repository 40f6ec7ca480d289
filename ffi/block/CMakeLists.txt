add_sources(
  CPU cpu_handlers.cc handlers.cc
  CPU_KERNELS matmul_cpu.cc sampled_cpu.cc
  CUDA cuda_handlers.cc handlers.cc
  PORTABLE_KERNELS cuda_plan.cc cost_model.cc general_sm80.cu matmul_tiled_sm80.cu sampled_tiled_sm80.cu
  HOPPER_KERNELS matmul_persistent_sm90.cu matmul_split_k_sm90.cu sampled_segments_sm90.cu
)
