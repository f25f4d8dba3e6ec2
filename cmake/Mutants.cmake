# A mutant is a patch, applied at build time to a copy of kernels/. The build fails if it no longer applies.

find_program(ATTNFUZZ_PATCH patch REQUIRED)

# attnfuzz_mutate(<variable> <patch> <source under kernels/>...) sets the variable to the mutated sources, as C++ for
# the CPU back end. Link them ahead of the libraries that they replace parts of.
function(attnfuzz_mutate variable mutant)
  cmake_path(GET mutant STEM name)
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/${name})
  list(TRANSFORM ARGN PREPEND ${copy}/kernels/ OUTPUT_VARIABLE sources)
  file(GLOB_RECURSE originals ${PROJECT_SOURCE_DIR}/kernels/*.cu ${PROJECT_SOURCE_DIR}/kernels/*.?pp)
  add_custom_command(OUTPUT ${sources}
    COMMAND ${CMAKE_COMMAND} -E rm -rf ${copy}
    COMMAND ${CMAKE_COMMAND} -E copy_directory ${PROJECT_SOURCE_DIR}/kernels ${copy}/kernels
    COMMAND ${ATTNFUZZ_PATCH} --quiet --force --fuzz=0 -p1 -d ${copy} -i ${mutant}
    DEPENDS ${mutant} ${originals}
    COMMENT "Planting ${name}"
    VERBATIM)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -w)
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()
