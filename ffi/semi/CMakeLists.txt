add_sources(
  CPU cpu_handlers.cc handlers.cc host_pack.cc
  CPU_KERNELS convert_cpu.cc matmul_cpu.cc transposable_cpu.cc
  CUDA cuda_handlers.cc handlers.cc
  PORTABLE_KERNELS convert_sm80.cu cuda_plan.cc cost_model.cc matmul_decoded_sm80.cu matmul_scalar_sm80.cu
    matmul_stream_sm80.cu matmul_tiled_sm80.cu transposable_sm80.cu
  HOPPER_KERNELS matmul_16bit_sm90.cu matmul_4bit_sm90.cu matmul_8bit_sm90.cu matmul_8bit_groups_sm90.cu
    ragged_sampled_sm90.cu ragged_transposed_sm90.cu
)
