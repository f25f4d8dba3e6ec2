attnfuzz_add_test(planner_test
  SOURCES figures_test.cpp page_table_test.cpp planner_test.cpp split_case_test.cpp
  LIBRARIES attnfuzz_planner attnfuzz_oracle attnfuzz_properties)

# These need the batches and back ends of the kernels' tests, which are slow to compile twice.
target_sources(kernels_test PRIVATE mixed_test.cpp planned_attention_test.cpp)
