add_subdirectory(simt)

set(ATTNFUZZ_KERNEL_INCLUDE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/include)
add_subdirectory(planner)

attnfuzz_compile_together(attnfuzz_simt_cpu)
# The fuzz tests replace single objects of the planner with faulty ones, as other tests do with the kernels.
if(NOT ATTNFUZZ_SANITIZE)
  attnfuzz_compile_together(attnfuzz_planner)
endif()

set(ATTNFUZZ_KERNEL_SOURCES src/decode.cu src/merge.cu src/mixed.cu src/plain.cu src/prefill.cu src/refusals.cu
  src/splits.cu backward/backward.cu backward/plain_backward.cu backward/row_passes.cu serving/append.cu
  serving/serve.cu delta/chunked.cu delta/recurrent.cu)
list(TRANSFORM ATTNFUZZ_KERNEL_SOURCES PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)

set_source_files_properties(${ATTNFUZZ_KERNEL_SOURCES} PROPERTIES LANGUAGE CXX)
add_library(attnfuzz_kernels_cpu STATIC ${ATTNFUZZ_KERNEL_SOURCES})
add_library(attnfuzz::kernels_cpu ALIAS attnfuzz_kernels_cpu)
target_include_directories(attnfuzz_kernels_cpu PUBLIC $<BUILD_INTERFACE:${ATTNFUZZ_KERNEL_INCLUDE_DIR}>)
target_compile_definitions(attnfuzz_kernels_cpu PUBLIC $<$<COMPILE_LANGUAGE:CXX>:ATTNFUZZ_SIMT_CPU>)
target_compile_definitions(attnfuzz_kernels_cpu PRIVATE ATTNFUZZ_SIMT_FLATTEN)
target_link_libraries(attnfuzz_kernels_cpu PUBLIC attnfuzz_planner attnfuzz_simt_cpu)

if(ATTNFUZZ_HAVE_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(attnfuzz_kernels_cuda PUBLIC attnfuzz_planner)
endif()
