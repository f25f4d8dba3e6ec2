attnfuzz_add_test(planner_test
  SOURCES figures_test.cpp page_table_test.cpp planner_test.cpp split_case_test.cpp
    ../../properties/choices.cpp ../../properties/draw_split.cpp ../../properties/simpler_splits.cpp
  LIBRARIES attnfuzz_planner attnfuzz_oracle)

# These need the batches and back ends of the kernels' tests, which are slow to compile twice.
target_sources(kernels_test PRIVATE mixed_test.cpp planned_attention_test.cpp)
