# The CUDA kernels and their checks, compiled for the CPU against the headers in this folder, with ASan.

if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  return()
endif()

set(KERNELS ${HOPPER_KERNELS} ${PORTABLE_KERNELS})
set_source_files_properties(${KERNELS} ${CHECKS} PROPERTIES LANGUAGE CXX)

add_library(emulated_kernels STATIC ${KERNELS} threads.cc runtime.cc)
target_include_directories(emulated_kernels BEFORE PUBLIC .)
# Threads change stacks behind ASan's back, so it watches only the heap: device and shared memory.
target_compile_options(emulated_kernels PUBLIC -O1 -w -Wno-psabi -fno-strict-aliasing -fwrapv -fsanitize=address
                       --param=asan-stack=0 "SHELL:-include ${CMAKE_CURRENT_SOURCE_DIR}/emulator.h")
target_link_options(emulated_kernels PUBLIC -fsanitize=address)

foreach(source ${CHECKS})
  get_filename_component(name ${source} NAME_WE)
  add_executable(emulated_${name} ${source})
  set_target_properties(emulated_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  target_include_directories(emulated_${name} BEFORE PRIVATE .)
  target_link_libraries(emulated_${name} PRIVATE emulated_kernels)
endforeach()
