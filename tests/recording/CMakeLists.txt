attnfuzz_add_test(recording_test
  SOURCES command_test.cpp evidence_test.cpp formats_test.cpp forms.cpp meaning_test.cpp names_test.cpp
    pickles_test.cpp serving_test.cpp ../support/program.cpp
  LIBRARIES attnfuzz_recording attnfuzz_report)
add_dependencies(recording_test attnfuzz)
