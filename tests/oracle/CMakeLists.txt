add_subdirectory(attention)
target_sources(oracle_test PRIVATE backward/climb_test.cpp backward/definition_test.cpp backward/statistical_test.cpp
  backward/training_call.cpp
  delta/causes_test.cpp delta/delta_test.cpp delta/modelled_call.cpp
  merge/merge_test.cpp planner/rules_test.cpp)
# The harness makes the inputs of the delta rule's calls.
target_link_libraries(oracle_test PRIVATE attnfuzz_harness)
