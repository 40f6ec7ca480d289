cmake_minimum_required(VERSION 3.25)
project(jaxsparse LANGUAGES CXX)

# build_backend/jaxsparse_build.py decides this, and supplies nvcc.
option(JAXSPARSE_CUDA "Build the CUDA module" OFF)
option(JAXSPARSE_CUDA_TOOLS "Build the programs that check and time every CUDA plan" OFF)
option(JAXSPARSE_SANITIZE "Build the CPU module with ASan and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

function(ask_python variable code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(JAXLIB_DIR "import jaxlib; print(jaxlib.__path__[0])")
ask_python(JAXLIB_VERSION "import jaxlib; print(jaxlib.__version__)")
include_directories(ffi)
include_directories(SYSTEM "${JAXLIB_DIR}/include")
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall>)

function(add_module name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_DOMAIN jaxsparse ${ARGN})
  target_compile_definitions(${name} PRIVATE JAXSPARSE_JAXLIB_VERSION="${JAXLIB_VERSION}")
  install(TARGETS ${name} LIBRARY DESTINATION jaxsparse/_src)
endfunction()

# The CPU module.

add_module(_cpu ffi/cpu_module.cc ffi/semi/handlers.cc ffi/semi/cpu_handlers.cc
           ffi/block/handlers.cc ffi/block/cpu_handlers.cc ffi/csr/handlers.cc ffi/csr/cpu_handlers.cc
           ffi/csr/sort_cpu.cc ffi/host/turn.cc)
if(JAXSPARSE_SANITIZE)
  set(SANITIZE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_cpu PRIVATE ${SANITIZE})
  target_link_options(_cpu PRIVATE ${SANITIZE})
endif()

function(add_cpu_kernels isa)
  add_library(cpu_${isa} OBJECT ffi/semi/matmul_cpu.cc ffi/semi/convert_cpu.cc ffi/semi/two_way_cpu.cc
              ffi/block/matmul_cpu.cc ffi/block/sampled_cpu.cc
              ffi/csr/matmul_cpu.cc ffi/csr/sampled_cpu.cc ffi/csr/softmax_cpu.cc)
  target_compile_definitions(cpu_${isa} PRIVATE JAXSPARSE_ISA_${isa})
  target_compile_options(cpu_${isa} PRIVATE -ffp-contract=fast -fno-strict-aliasing -fwrapv ${SANITIZE} ${ARGN})
  target_link_libraries(_cpu PRIVATE cpu_${isa})
endfunction()

add_cpu_kernels(BASELINE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_compile_definitions(_cpu PRIVATE JAXSPARSE_X86)
  add_cpu_kernels(AVX2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
                  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)  # GCC 12 warns of its own intrinsics
endif()

if(NOT JAXSPARSE_CUDA)
  return()
endif()

# The CUDA module. It links the runtime statically and no driver, so it imports anywhere.

ask_python(CUDA_WHEEL "
import pathlib, sys
print(next((p for p in (pathlib.Path(d, 'nvidia/cu13') for d in sys.path) if (p / 'bin/nvcc').exists()), ''))")
if(CUDA_WHEEL AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "${CUDA_WHEEL}/bin/nvcc")
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${CUDA_WHEEL}/lib\"")
endif()
set(CMAKE_CUDA_ARCHITECTURES 80 90-real)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=--warn-on-local-memory-usage>")

set(HOPPER_KERNELS ffi/semi/matmul_persistent_sm90.cu ffi/semi/matmul_split_sm90.cu ffi/semi/matmul_bytes_sm90.cu
    ffi/block/matmul_persistent_sm90.cu ffi/block/matmul_split_sm90.cu ffi/block/sampled_runs_sm90.cu
    ffi/attention/forward_sm90.cu ffi/attention/backward_sm90.cu)
set(PORTABLE_KERNELS ffi/semi/cuda_plan.cc ffi/semi/cuda_byte_plan.cc ffi/semi/convert_sm80.cu
    ffi/semi/matmul_scalar_sm80.cu ffi/semi/matmul_stream_sm80.cu ffi/semi/matmul_tiled_sm80.cu
    ffi/semi/matmul_bytes_sm80.cu ffi/block/cuda_plan.cc ffi/block/general_sm80.cu ffi/block/matmul_tiled_sm80.cu
    ffi/block/sampled_tiled_sm80.cu ffi/rows/quantize_sm80.cu ffi/csr/matmul_sm80.cu ffi/csr/sampled_sm80.cu
    ffi/semi/two_way_sm80.cu ffi/csr/matmul_teams_sm80.cu ffi/csr/softmax_sm80.cu ffi/csr/convert_sm80.cu
    ffi/attention/schedule_sm80.cu ffi/attention/portable_sm80.cu ffi/attention/mend_sm80.cu)

add_library(cuda_hopper OBJECT ${HOPPER_KERNELS})
set_target_properties(cuda_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
add_library(cuda_kernels STATIC $<TARGET_OBJECTS:cuda_hopper> ${PORTABLE_KERNELS} ffi/common/device.cu)

add_module(_cuda ffi/cuda_module.cc ffi/semi/handlers.cc ffi/semi/cuda_handlers.cc
           ffi/block/handlers.cc ffi/block/cuda_handlers.cc ffi/rows/cuda_handlers.cc
           ffi/csr/handlers.cc ffi/csr/cuda_handlers.cc ffi/attention/cuda_handlers.cc)
target_link_libraries(_cuda PRIVATE cuda_kernels)

if(JAXSPARSE_CUDA_TOOLS)
  foreach(source tests/cuda/check_semi.cu tests/cuda/check_block.cu tests/cuda/check_rows.cu
          tests/cuda/check_csr.cu tests/cuda/check_two_way.cu tests/cuda/check_attention.cu
          benchmarks/time_plans.cu benchmarks/time_csr_plans.cu)
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_include_directories(${name} PRIVATE tests/cuda)
    target_compile_options(${name} PRIVATE --extended-lambda)
    target_link_libraries(${name} PRIVATE cuda_kernels)
  endforeach()
  add_subdirectory(tests/cuda/emulator)
endif()
