# The libFuzzer programs. Only a second compile of the code under test gives coverage, and it is linked ahead of
# the libraries that hold the first. Coverage of the oracle or the harness would only slow and mislead the search.

# attnfuzz_guide_by(<target>) instruments a target's sources for libFuzzer. Tracing comparisons helps only where
# they are with the input's own bytes, and the depth of the stack means nothing among fibers.
function(attnfuzz_guide_by target)
  target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp,stack-depth
    -fsanitize-coverage-ignorelist=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/not_under_test.txt)
endfunction()

# attnfuzz_add_fuzzer(<name> <fuzz target> <object library>...)
function(attnfuzz_add_fuzzer name fuzz_target)
  add_executable(${name} EXCLUDE_FROM_ALL)
  target_link_libraries(${name} PRIVATE attnfuzz_fuzz_driver attnfuzz_entry_${fuzz_target} ${ARGN} attnfuzz_fuzz)
  # Code under test is compiled again and linked first. A library's copy may come too, with its neighbours.
  target_link_options(${name} PRIVATE -fsanitize=fuzzer LINKER:--allow-multiple-definition)
endfunction()

function(attnfuzz_compile_again name library)
  get_target_property(sources ${library} SOURCES)
  get_target_property(folder ${library} SOURCE_DIR)
  if(ARGN)
    set(sources ${ARGN})
  endif()
  add_library(${name} OBJECT EXCLUDE_FROM_ALL)
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
    set_source_files_properties(${source} PROPERTIES LANGUAGE CXX)
    target_sources(${name} PRIVATE ${source})
  endforeach()
  target_link_libraries(${name} PRIVATE ${library})
endfunction()

add_library(attnfuzz_fuzz_driver OBJECT EXCLUDE_FROM_ALL driver.cpp)
target_link_libraries(attnfuzz_fuzz_driver PRIVATE attnfuzz_fuzz)
add_custom_target(attnfuzz_fuzzers ALL)
foreach(name attention backward batch_split case_file delta key_lists merge page_table recordings state_slots)
  add_dependencies(attnfuzz_fuzzers attnfuzz_fuzz_${name})
  add_library(attnfuzz_entry_${name} OBJECT EXCLUDE_FROM_ALL linked_target.cpp)
  target_include_directories(attnfuzz_entry_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  # A target without a file of its own runs the bundled kernels of the operation that names it.
  set(target "bundled(\"${name}\")")
  file(GLOB_RECURSE own_file ${name}.cpp)
  if(own_file)
    set(target "${name}()")
  endif()
  target_compile_definitions(attnfuzz_entry_${name} PRIVATE ATTNFUZZ_FUZZ_TARGET=${target})
  # An input frees all that it allocates, so a small quarantine still spans many. A planner's inputs take a few
  # kilobytes each, and run much faster if freed blocks and frames come round while they are in the cache.
  set(quarantine quarantine_size_mb=32)
  if(name STREQUAL batch_split)
    set(quarantine quarantine_size_mb=1:thread_local_quarantine_size_kb=64:max_uar_stack_size_log=16)
  endif()
  target_compile_definitions(attnfuzz_entry_${name} PRIVATE ATTNFUZZ_QUARANTINE="${quarantine}")
endforeach()

attnfuzz_compile_again(attnfuzz_guiding_kernels attnfuzz_kernels_cpu)
attnfuzz_compile_again(attnfuzz_guiding_planner attnfuzz_planner)
attnfuzz_compile_again(attnfuzz_guiding_readers attnfuzz_problem
  attention/case_file.cpp attention/contract_file.cpp attention/validate.cpp gate/known_failure.cpp merge/case_file.cpp
  attention/key_lists.cpp attention/rotary.cpp attention/stages.cpp tensor/scaled_format.cpp tensor/scaled_format_file.cpp
  attention/validate_memory.cpp delta/case_file.cpp delta/contract.cpp delta/validate.cpp
  backward/case.cpp backward/contract.cpp backward/pass.cpp operations.cpp planner/case.cpp ../support/field.cpp ../support/text_file.cpp)
attnfuzz_compile_together(attnfuzz_guiding_readers)
foreach(part kernels planner readers)
  attnfuzz_guide_by(attnfuzz_guiding_${part})
endforeach()
# No other target runs this library, so it needs no second compile.
attnfuzz_guide_by(attnfuzz_recording)

attnfuzz_add_fuzzer(attnfuzz_fuzz_attention attention attnfuzz_guiding_kernels attnfuzz_guiding_planner)
attnfuzz_add_fuzzer(attnfuzz_fuzz_backward backward attnfuzz_guiding_kernels attnfuzz_guiding_planner)
attnfuzz_add_fuzzer(attnfuzz_fuzz_batch_split batch_split attnfuzz_guiding_planner)
attnfuzz_add_fuzzer(attnfuzz_fuzz_case_file case_file attnfuzz_guiding_readers)
attnfuzz_add_fuzzer(attnfuzz_fuzz_delta delta attnfuzz_guiding_kernels attnfuzz_guiding_planner)
attnfuzz_add_fuzzer(attnfuzz_fuzz_key_lists key_lists attnfuzz_guiding_kernels attnfuzz_guiding_planner)
attnfuzz_add_fuzzer(attnfuzz_fuzz_merge merge attnfuzz_guiding_kernels attnfuzz_guiding_planner)
attnfuzz_add_fuzzer(attnfuzz_fuzz_page_table page_table attnfuzz_guiding_kernels attnfuzz_guiding_planner)
attnfuzz_add_fuzzer(attnfuzz_fuzz_recordings recordings)
attnfuzz_add_fuzzer(attnfuzz_fuzz_state_slots state_slots attnfuzz_guiding_kernels attnfuzz_guiding_planner)

# For fuzz/coverage: the same programs, counting lines for llvm-cov instead.
attnfuzz_compile_again(attnfuzz_counted_kernels attnfuzz_kernels_cpu)
attnfuzz_compile_again(attnfuzz_counted_planner attnfuzz_planner)
foreach(part kernels planner)
  target_compile_options(attnfuzz_counted_${part} PRIVATE -fprofile-instr-generate -fcoverage-mapping -fno-sanitize=all)
endforeach()
add_custom_target(attnfuzz_line_counters)
foreach(name attention backward batch_split delta key_lists merge page_table state_slots)
  attnfuzz_add_fuzzer(attnfuzz_lines_${name} ${name} attnfuzz_counted_kernels attnfuzz_counted_planner)
  target_link_options(attnfuzz_lines_${name} PRIVATE -fprofile-instr-generate)
  add_dependencies(attnfuzz_line_counters attnfuzz_lines_${name})
endforeach()
