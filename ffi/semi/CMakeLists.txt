add_sources(
  CPU cpu_handlers.cc handlers.cc host_pack.cc
  CPU_KERNELS convert_cpu.cc matmul_cpu.cc transposable_cpu.cc
  CUDA cuda_handlers.cc handlers.cc
  PORTABLE_KERNELS convert_sm80.cu cuda_plan.cc cost_model.cc matmul_8bit_sm80.cu matmul_scalar_sm80.cu
    matmul_stream_sm80.cu matmul_tiled_sm80.cu transposable_sm80.cu
  HOPPER_KERNELS matmul_8bit_sm90.cu matmul_persistent_sm90.cu matmul_split_k_sm90.cu
)
