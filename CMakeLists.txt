cmake_minimum_required(VERSION 3.22)
project(attnfuzz VERSION 0.1.0 LANGUAGES C CXX)

option(ATTNFUZZ_CUDA "Build the GPU back end where the CUDA Toolkit is found" ON)
option(ATTNFUZZ_HOPPER "Build the kernels that only sm_90 runs" ON)
option(ATTNFUZZ_TESTS "Build the tests" ON)
option(ATTNFUZZ_PYTHON "Build the Python extension" OFF)
option(ATTNFUZZ_MANYLINUX "Build for scripts/build-wheel, which supplies the compilers and libraries" OFF)
option(ATTNFUZZ_SANITIZE "Build host code with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(ATTNFUZZ_WERROR "Treat compiler warnings as errors" OFF)
option(ATTNFUZZ_UNITY "Compile each target's files as one, which makes a whole build far quicker" ON)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)

# Ninja starts on the folders in this order. The short compiles come last, so that no core is idle at the end.
foreach(folder support problem oracle harness properties recording report driver cli kernels subjects fuzz bench
    mutation/baselines)
  add_subdirectory(${folder})
endforeach()
if(ATTNFUZZ_PYTHON)
  add_subdirectory(python)
  attnfuzz_compile_together(attnfuzz_python)
endif()

include(cmake/Install.cmake)

if(ATTNFUZZ_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
