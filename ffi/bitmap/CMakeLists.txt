add_sources(
  CPU convert_cpu.cc cpu_handlers.cc handlers.cc host_pack.cc
  CPU_KERNELS matmul_cpu.cc
  CUDA cuda_handlers.cc handlers.cc
  PORTABLE_KERNELS convert_sm80.cu cost_model.cc cuda_plan.cc matmul_stream_sm80.cu
  HOPPER_KERNELS matmul_stream_sm90.cu matmul_tiled_sm90.cu
)
