find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Optimising GoogleTest's macros takes longer than running them. Models that do real arithmetic are named.
set(ATTNFUZZ_OPTIMISED_TEST_SOURCES "flash_model|long_rows|emulated_gpu|hostile|^climb[.]|misread|^call[.]|^batch[.]|back_end_cpu|primitives|strictness")

# attnfuzz_add_test(<name> SOURCES <file>... LIBRARIES <target>...) makes one GoogleTest program.
function(attnfuzz_add_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  attnfuzz_compile_together(${name})
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  list(FILTER ARG_SOURCES INCLUDE REGEX "${ATTNFUZZ_OPTIMISED_TEST_SOURCES}")
  set_property(SOURCE ${ARG_SOURCES} APPEND PROPERTY COMPILE_OPTIONS -O1)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(${name} PRIVATE ATTNFUZZ_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 600)
endfunction()

# Deliberately wrong subjects, for the tests of the program.
set(ATTNFUZZ_TEST_SUBJECTS ${PROJECT_BINARY_DIR}/test-subjects)

foreach(folder problem oracle kernels planner properties report recording mutants faulty cli fuzz)
  add_subdirectory(${folder})
endforeach()
