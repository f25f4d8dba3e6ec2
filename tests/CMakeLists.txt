find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# attnfuzz_add_test(<name> SOURCES <file>... LIBRARIES <target>...) makes one GoogleTest program.
function(attnfuzz_add_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(${name} PRIVATE ATTNFUZZ_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 600)
endfunction()

# Deliberately wrong subjects, for the tests of the program.
set(ATTNFUZZ_TEST_SUBJECTS ${PROJECT_BINARY_DIR}/test-subjects)

foreach(folder problem oracle kernels planner properties report recording mutants faulty cli fuzz)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
