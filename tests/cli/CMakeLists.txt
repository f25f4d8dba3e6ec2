attnfuzz_add_test(cli_test
  SOURCES campaign_test.cpp commands_test.cpp faults_test.cpp gate_test.cpp harness_test.cpp serving_faults_test.cpp
    delta_test.cpp machine_errors_test.cpp merge_test.cpp scope_test.cpp ../support/program.cpp
  LIBRARIES attnfuzz_harness attnfuzz_recording attnfuzz_report)
add_dependencies(cli_test attnfuzz attnfuzz_faulty attnfuzz_mutants)
