add_executable(attnfuzz_bench_cpu EXCLUDE_FROM_ALL cpu_back_end.cpp)
target_link_libraries(attnfuzz_bench_cpu PRIVATE attnfuzz_kernels_cpu)

if(ATTNFUZZ_HAVE_CUDA)
  add_library(attnfuzz_bench MODULE EXCLUDE_FROM_ALL bridge.cpp)
  target_link_libraries(attnfuzz_bench PRIVATE attnfuzz_kernels_cuda)
  # Not among the plug-ins, since it is not a subject.
  set_target_properties(attnfuzz_bench PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endif()
