# The tests of the harness and of the reports join this program, because each program adds to the compile time.
attnfuzz_add_test(driver_test
  SOURCES counting_test.cpp records_test.cpp spreading_test.cpp
  LIBRARIES attnfuzz_driver)
add_dependencies(driver_test attnfuzz)
