attnfuzz_add_test(properties_test
  SOURCES generators_test.cpp judging_test.cpp serving_test.cpp shrink_test.cpp spreading_test.cpp storage_test.cpp
    merge_test.cpp
  LIBRARIES attnfuzz_driver)
add_dependencies(properties_test attnfuzz attnfuzz_mutants)
