attnfuzz_add_test(kernels_test
  SOURCES attention_test.cpp back_end_cpu.cpp batch.cpp features_test.cpp primitives_test.cpp refusals_test.cpp
    strictness_test.cpp mma_shortcuts_test.cpp backward/backward_test.cpp backward/backward_batch.cpp
    planner/figures_test.cpp planner/mixed_test.cpp planner/page_table_test.cpp planner/planned_attention_test.cpp
    planner/planner_test.cpp delta/refusals_test.cpp
  LIBRARIES attnfuzz_kernels_cpu attnfuzz_planner attnfuzz_oracle)

if(ATTNFUZZ_SANITIZE)
  target_compile_definitions(kernels_test PRIVATE ATTNFUZZ_TEST_ASAN)
endif()
if(ATTNFUZZ_HAVE_CUDA)
  target_sources(kernels_test PRIVATE back_end_cuda.cu)
  target_compile_definitions(kernels_test PRIVATE ATTNFUZZ_TEST_CUDA)
  target_link_libraries(kernels_test PRIVATE attnfuzz_kernels_cuda)
  set_target_properties(kernels_test PROPERTIES CUDA_STANDARD 20)
endif()
