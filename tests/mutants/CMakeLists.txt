# Each mutant is the bundled plug-in with a fault planted in its plain kernel.
include(${PROJECT_SOURCE_DIR}/cmake/Mutants.cmake)

add_library(attnfuzz_mutant_entry OBJECT entry.cpp)
target_link_libraries(attnfuzz_mutant_entry PRIVATE attnfuzz_adapters_cpu)

add_custom_target(attnfuzz_mutants)
foreach(name alibi_sign causal_off_by_one missing_barrier page_offset_32_bits page_table_ignored stride_ignored
    temperature_position wrong_kv_head key_in_16_bits truncated_output)
  attnfuzz_mutate(sources ${CMAKE_CURRENT_SOURCE_DIR}/${name}.cmake src/plain.cu)
  add_library(${name} MODULE ${sources})
  target_link_libraries(${name} PRIVATE attnfuzz_mutant_entry attnfuzz_adapters_cpu)
  set_target_properties(${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${ATTNFUZZ_TEST_SUBJECTS})
  add_dependencies(attnfuzz_mutants ${name})
endforeach()
