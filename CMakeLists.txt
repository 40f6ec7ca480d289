cmake_minimum_required(VERSION 3.25)
project(jaxsparse LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "^(GNU|Clang|AppleClang)$" OR MSVC)
  message(FATAL_ERROR "jaxsparse's CPU kernels need the vector extensions of GCC or Clang, and this compiler is "
                      "${CMAKE_CXX_COMPILER_ID}. Set CXX to g++ or clang++. On Windows, build in WSL.")
endif()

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
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall>)

function(add_module name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_DOMAIN jaxsparse ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE "${JAXLIB_DIR}/include")
  target_compile_definitions(${name} PRIVATE JAXSPARSE_JAXLIB_VERSION="${JAXLIB_VERSION}")
  install(TARGETS ${name} LIBRARY DESTINATION jaxsparse/_src)
endfunction()

# Each folder lists its sources by kind:
#   CPU               compiled once, into the CPU module
#   CPU_KERNELS       compiled for each instruction set
#   CUDA              handlers, compiled into the CUDA module
#   PORTABLE_KERNELS  CUDA kernels for sm_80 and later, and the plans that choose among kernels
#   HOPPER_KERNELS    CUDA kernels for sm_90a
set(KINDS CPU CPU_KERNELS CUDA PORTABLE_KERNELS HOPPER_KERNELS)

macro(add_sources)
  cmake_parse_arguments(OWN "" "" "${KINDS}" ${ARGN})
  foreach(kind ${KINDS})
    list(TRANSFORM OWN_${kind} PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
    set(${kind} ${${kind}} ${OWN_${kind}} PARENT_SCOPE)
  endforeach()
endmacro()

foreach(folder common gemm quant attention semi block csr bitmap)
  add_subdirectory(ffi/${folder})
endforeach()

# The CPU module.

add_module(_cpu ffi/cpu_module.cc ${CPU})
if(JAXSPARSE_SANITIZE)
  set(SANITIZE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_cpu PRIVATE ${SANITIZE})
  target_link_options(_cpu PRIVATE ${SANITIZE})
endif()

function(add_cpu_kernels isa)
  add_library(cpu_${isa} OBJECT ${CPU_KERNELS})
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
  set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L\"${CUDA_WHEEL}/lib\"")  # CMake's test of nvcc prefers this to any default
endif()
# Machine code for Ampere and Ada, Hopper, and both kinds of Blackwell, and PTX for any other GPU.
set(CMAKE_CUDA_ARCHITECTURES 80 90-real 100-real 120-real CACHE STRING "The GPUs of the portable kernels")
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all;-Xptxas=--warn-on-local-memory-usage>")

add_library(cuda_hopper OBJECT ${HOPPER_KERNELS})
set_target_properties(cuda_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
add_library(cuda_kernels STATIC $<TARGET_OBJECTS:cuda_hopper> ${PORTABLE_KERNELS} ffi/common/device.cu)

add_module(_cuda ffi/cuda_module.cc ${CUDA})
target_link_libraries(_cuda PRIVATE cuda_kernels)

if(JAXSPARSE_CUDA_TOOLS)
  file(GLOB CHECKS CONFIGURE_DEPENDS tests/cuda/check_*.cu)
  file(GLOB TIMERS CONFIGURE_DEPENDS benchmarks/time_*.cu)
  foreach(source ${CHECKS} ${TIMERS})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_include_directories(${name} PRIVATE tests/cuda)
    target_compile_options(${name} PRIVATE --extended-lambda)
    target_link_libraries(${name} PRIVATE cuda_kernels)
  endforeach()
  add_subdirectory(tests/cuda/emulator)
endif()
