add_subdirectory(attention)
target_sources(oracle_test PRIVATE backward/climb_test.cpp backward/definition_test.cpp backward/statistical_test.cpp
  backward/training_call.cpp
  merge/merge_test.cpp planner/rules_test.cpp)
