attnfuzz_add_test(recording_test
  SOURCES evidence_test.cpp export_stages_test.cpp export_test.cpp formats_test.cpp forms.cpp
    gradients_test.cpp judge_test.cpp meaning_test.cpp names_test.cpp pickles_test.cpp serving_test.cpp
    stages_test.cpp ../support/program.cpp
  LIBRARIES attnfuzz_driver)
add_dependencies(recording_test attnfuzz)
