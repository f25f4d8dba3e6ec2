# Each mutant is the bundled plain kernel with one fault, from this folder or from those that shipped elsewhere.
include(${PROJECT_SOURCE_DIR}/cmake/Mutants.cmake)

add_library(attnfuzz_mutant_entry OBJECT ${PROJECT_SOURCE_DIR}/mutation/libraries/entry.cpp)
target_compile_definitions(attnfuzz_mutant_entry PRIVATE ATTNFUZZ_ONLY_SUBJECT=plain)
target_link_libraries(attnfuzz_mutant_entry PRIVATE attnfuzz_adapters_cpu)

set(shipped dense_q_at_head_size_256 group_taken_as_power_of_two page_offset_wraps position_in_int16
  scale_not_in_cache_key)
list(TRANSFORM shipped REPLACE .+ ${PROJECT_SOURCE_DIR}/mutation/shipped/\\0.patch)
file(GLOB own CONFIGURE_DEPENDS *.patch)

add_custom_target(attnfuzz_mutants)
foreach(patch ${own} ${shipped})
  cmake_path(GET patch STEM name)
  attnfuzz_mutate(sources ${patch} src/plain.cu)
  add_library(${name} MODULE ${sources})
  target_link_libraries(${name} PRIVATE attnfuzz_mutant_entry attnfuzz_adapters_cpu)
  set_target_properties(${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${ATTNFUZZ_TEST_SUBJECTS})
  add_dependencies(attnfuzz_mutants ${name})
endforeach()
