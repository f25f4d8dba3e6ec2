# This is a separate library, because the program shrinks inputs with it and must not link the kernels.
add_library(attnfuzz_json_edits STATIC json_mutator.cpp)
target_include_directories(attnfuzz_json_edits PUBLIC ${PROJECT_SOURCE_DIR})

# The targets themselves need no libFuzzer, so that tests can replay the corpus in any build.
add_library(attnfuzz_fuzz_subjects OBJECT ../subjects/bundled.cpp)
target_link_libraries(attnfuzz_fuzz_subjects PRIVATE attnfuzz_adapters_cpu)

add_library(attnfuzz_fuzz STATIC
  any_subject.cpp bundled.cpp case_file.cpp recordings.cpp
  attention/key_lists.cpp attention/list_model.cpp attention/page_table.cpp attention/table_model.cpp
  delta/state_slots.cpp planner/batch_split.cpp planner/calls.cpp)
attnfuzz_compile_together(attnfuzz_fuzz)
# Only the objects: a plug-in's link options would hide a sanitizer's allocator from shared libraries.
target_sources(attnfuzz_fuzz PRIVATE $<TARGET_OBJECTS:attnfuzz_fuzz_subjects> $<TARGET_OBJECTS:attnfuzz_adapters_cpu>)
target_link_libraries(attnfuzz_fuzz PUBLIC attnfuzz_json_edits attnfuzz_properties attnfuzz_recording
  PRIVATE attnfuzz_kernels_cpu)

if(ATTNFUZZ_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  include(Programs.cmake)
endif()
