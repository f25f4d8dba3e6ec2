add_executable(attnfuzz_bench_cpu EXCLUDE_FROM_ALL cpu_back_end.cpp)
target_link_libraries(attnfuzz_bench_cpu PRIVATE attnfuzz_kernels_cpu)

add_executable(attnfuzz_bench_cases EXCLUDE_FROM_ALL small_cases.cpp)
target_link_libraries(attnfuzz_bench_cases PRIVATE attnfuzz_properties)

# These libraries are not subjects, so they stay out of the folder of plug-ins.
add_library(attnfuzz_bench_oracle MODULE EXCLUDE_FROM_ALL oracle_bridge.cpp)
target_link_libraries(attnfuzz_bench_oracle PRIVATE attnfuzz_oracle)
set_target_properties(attnfuzz_bench_oracle PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# This target builds all that speed.py needs.
add_custom_target(attnfuzz_benchmarks)
add_dependencies(attnfuzz_benchmarks attnfuzz attnfuzz_bench_cases attnfuzz_bench_oracle)

if(ATTNFUZZ_HAVE_CUDA)
  add_library(attnfuzz_bench MODULE EXCLUDE_FROM_ALL kernel_bridge.cpp)
  target_link_libraries(attnfuzz_bench PRIVATE attnfuzz_kernels_cuda)
  add_dependencies(attnfuzz_benchmarks attnfuzz_bench)
  set_target_properties(attnfuzz_bench PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endif()
