# A mutant is a few text replacements, applied at build time to a copy of kernels/. Its file has lines like
#
#   replace(src/scores.hpp "position + right + 1" "position + right + 2")
#
# and the build fails unless each old text occurs exactly once.

if(CMAKE_SCRIPT_MODE_FILE)
  function(replace file old new)
    file(READ ${TO}/${file} text)
    string(FIND "${text}" "${old}" first)
    string(FIND "${text}" "${old}" last REVERSE)
    if(first EQUAL -1 OR NOT first EQUAL last)
      message(FATAL_ERROR "${MUTANT}: kernels/${file} must hold this exactly once:\n${old}")
    endif()
    string(REPLACE "${old}" "${new}" text "${text}")
    file(WRITE ${TO}/${file} "${text}")
  endfunction()

  file(REMOVE_RECURSE ${TO})
  file(COPY ${FROM}/ DESTINATION ${TO})
  file(GLOB_RECURSE copies ${TO}/*)
  file(TOUCH ${copies})
  include(${MUTANT})
  return()
endif()

# attnfuzz_mutate(<variable> <mutant file> <source under kernels/>...) sets the variable to the mutated sources, as
# C++ for the CPU back end. Link them ahead of the libraries that they replace parts of.
function(attnfuzz_mutate variable mutant)
  cmake_path(GET mutant STEM name)
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/${name})
  list(TRANSFORM ARGN PREPEND ${copy}/ OUTPUT_VARIABLE sources)
  file(GLOB_RECURSE originals ${PROJECT_SOURCE_DIR}/kernels/*.cu ${PROJECT_SOURCE_DIR}/kernels/*.?pp)
  add_custom_command(OUTPUT ${sources}
    COMMAND ${CMAKE_COMMAND} -DFROM=${PROJECT_SOURCE_DIR}/kernels -DTO=${copy} -DMUTANT=${mutant}
      -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    DEPENDS ${mutant} ${originals}
    COMMENT "Planting ${name}"
    VERBATIM)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -w)
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()
