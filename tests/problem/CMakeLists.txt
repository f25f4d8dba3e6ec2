attnfuzz_add_test(problem_test
  SOURCES files_test.cpp gate_file_test.cpp key_lists_test.cpp numbers_test.cpp released_test.cpp result_test.cpp
    scaled_format_test.cpp stage_files_test.cpp
  LIBRARIES attnfuzz_problem)
