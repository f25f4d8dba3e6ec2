cmake_minimum_required(VERSION 3.22)
project(attnfuzz VERSION 0.1.0 LANGUAGES C CXX)

option(ATTNFUZZ_CUDA "Build the GPU back end where the CUDA Toolkit is found" ON)
option(ATTNFUZZ_TESTS "Build the tests" ON)
option(ATTNFUZZ_PYTHON "Build the Python extension" OFF)
option(ATTNFUZZ_SANITIZE "Build host code with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(ATTNFUZZ_WERROR "Treat compiler warnings as errors" OFF)
option(ATTNFUZZ_UNITY "Compile several files at a time, which makes a whole build far quicker" ON)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)

foreach(folder support problem oracle kernels harness subjects report properties recording fuzz driver cli bench
    mutation/baselines)
  add_subdirectory(${folder})
endforeach()
if(ATTNFUZZ_PYTHON)
  add_subdirectory(python)
endif()

if(ATTNFUZZ_SANITIZE)
  # With sanitizers, optimising these takes far longer than it saves.
  foreach(target attnfuzz_report attnfuzz_recording attnfuzz_driver attnfuzz)
    target_compile_options(${target} PRIVATE -O0)
  endforeach()
endif()

include(cmake/Install.cmake)

if(ATTNFUZZ_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
