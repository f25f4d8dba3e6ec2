attnfuzz_add_test(problem_test
  SOURCES files_test.cpp gate_file_test.cpp numbers_test.cpp released_test.cpp result_test.cpp
  LIBRARIES attnfuzz_problem)
