attnfuzz_add_test(properties_test
  SOURCES attention/generators_test.cpp attention/large_calls_test.cpp attention/model_config_test.cpp
    attention/options_test.cpp attention/serving_test.cpp attention/shrink_test.cpp attention/stages_test.cpp
    backward/cases_test.cpp delta/cases_test.cpp delta/engine_test.cpp merge/cases_test.cpp planner/cases_test.cpp
  LIBRARIES attnfuzz_fuzz attnfuzz_properties attnfuzz_planner)
add_dependencies(properties_test attnfuzz attnfuzz_mutants)
