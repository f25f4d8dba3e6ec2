# find_package(attnfuzz) reads this file. docs/reference/c-interface.md lists the targets and functions.

if(CMAKE_VERSION VERSION_LESS 3.22)
  set(attnfuzz_FOUND FALSE)
  set(attnfuzz_NOT_FOUND_MESSAGE "attnfuzz needs CMake 3.22 or later")
  return()
endif()
cmake_policy(VERSION 3.22...3.25)

include("${CMAKE_CURRENT_LIST_DIR}/attnfuzzTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/AddSubject.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake")
get_filename_component(attnfuzz_CORPUS_DIR "${CMAKE_CURRENT_LIST_DIR}/../../../share/attnfuzz/corpus" ABSOLUTE)

# The Toolkit is optional here, because only a project that links attnfuzz::kernels_cuda needs it.
if(TARGET attnfuzz::kernels_cuda AND NOT TARGET CUDA::cudart_static AND CMAKE_CXX_COMPILER_LOADED)
  find_package(CUDAToolkit QUIET)
endif()
