# The targets themselves need no libFuzzer, so that tests can replay the corpus in any build.
add_library(attnfuzz_fuzz_subjects OBJECT ../subjects/bundled.cpp)
target_link_libraries(attnfuzz_fuzz_subjects PRIVATE attnfuzz_adapters_cpu)

add_library(attnfuzz_fuzz STATIC
  attention.cpp batch_split.cpp case_file.cpp json_mutator.cpp page_table.cpp planner_calls.cpp table_model.cpp
  through_worker.cpp)
# Only the objects: a plug-in's link options would hide a sanitizer's allocator from shared libraries.
target_sources(attnfuzz_fuzz PRIVATE $<TARGET_OBJECTS:attnfuzz_fuzz_subjects> $<TARGET_OBJECTS:attnfuzz_adapters_cpu>)
target_link_libraries(attnfuzz_fuzz PUBLIC attnfuzz_properties PRIVATE attnfuzz_kernels_cpu)

if(ATTNFUZZ_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  include(Programs.cmake)
endif()
