attnfuzz_add_test(fuzz_test
  SOURCES command_test.cpp targets_test.cpp ../support/program.cpp
  LIBRARIES attnfuzz_fuzz attnfuzz_planner attnfuzz_report)
add_dependencies(fuzz_test attnfuzz attnfuzz_faulty attnfuzz_mutants)

if(NOT TARGET attnfuzz_fuzzers)
  return()
endif()

include(${PROJECT_SOURCE_DIR}/cmake/Mutants.cmake)
add_custom_target(attnfuzz_planted)
add_dependencies(fuzz_test attnfuzz_fuzzers attnfuzz_planted)
target_compile_definitions(fuzz_test PRIVATE ATTNFUZZ_TEST_FUZZERS)

# planted/<name> is a whole installation with one fault: the program, its bundled subjects and one fuzz target.
function(attnfuzz_plant patch fuzz_target source)
  cmake_path(ABSOLUTE_PATH patch NORMALIZE)
  cmake_path(GET patch STEM name)
  set(prefix ${PROJECT_BINARY_DIR}/planted/${name})
  attnfuzz_mutate(mutated ${patch} ${source})
  add_library(${name} OBJECT ${mutated})
  target_link_libraries(${name} PRIVATE attnfuzz_kernels_cpu)
  attnfuzz_guide_by(${name})

  attnfuzz_add_fuzzer(${name}_fuzzer ${fuzz_target})
  # Of an inline function the linker keeps the first copy.
  target_sources(${name}_fuzzer PRIVATE $<TARGET_OBJECTS:${name}>)
  foreach(library ${ARGN})
    target_sources(${name}_fuzzer PRIVATE $<FILTER:$<TARGET_OBJECTS:${library}>,EXCLUDE,/${source}>)
  endforeach()
  set_target_properties(${name}_fuzzer PROPERTIES
    OUTPUT_NAME attnfuzz_fuzz_${fuzz_target} RUNTIME_OUTPUT_DIRECTORY ${prefix}/bin)

  add_library(${name}_subjects MODULE)
  target_link_libraries(${name}_subjects PRIVATE ${name} attnfuzz_fuzz_subjects attnfuzz_adapters_cpu)
  set_target_properties(${name}_subjects PROPERTIES
    OUTPUT_NAME attnfuzz_bundled_cpu LIBRARY_OUTPUT_DIRECTORY ${prefix}/lib/attnfuzz)

  # The program follows a symbolic link before it looks for its plug-ins.
  add_custom_command(OUTPUT ${prefix}/bin/attnfuzz
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:attnfuzz> ${prefix}/bin/attnfuzz
    DEPENDS attnfuzz
    VERBATIM)
  add_custom_target(${name}_program DEPENDS ${prefix}/bin/attnfuzz)
  add_dependencies(attnfuzz_planted ${name}_fuzzer ${name}_subjects ${name}_program)
endfunction()

attnfuzz_plant(uniform_boundary.patch batch_split planner/split.cpp attnfuzz_guiding_planner)
attnfuzz_plant(reorder_loses_request.patch batch_split planner/reorder.cpp attnfuzz_guiding_planner)
attnfuzz_plant(tail_cut_keeps_kv_len.patch batch_split planner/slice.cpp attnfuzz_guiding_planner)
attnfuzz_plant(page_past_pool_accepted.patch page_table planner/page_table.cpp attnfuzz_guiding_planner)
attnfuzz_plant(../../mutation/shipped/next_page_id_prefetched.patch page_table src/plain.cu
  attnfuzz_guiding_kernels attnfuzz_guiding_planner)
attnfuzz_plant(../../mutation/shipped/leading_gap_gives_nan.patch key_lists serving/serve.cu
  attnfuzz_guiding_kernels attnfuzz_guiding_planner)
