add_subdirectory(attention)
target_sources(oracle_test PRIVATE merge/merge_test.cpp planner/rules_test.cpp)
