add_executable(attnfuzz command_line.cpp main.cpp)
target_link_libraries(attnfuzz PRIVATE attnfuzz_driver CLI11::CLI11)
attnfuzz_compile_together(attnfuzz)
attnfuzz_optimise_less(attnfuzz -Og)

add_dependencies(attnfuzz attnfuzz_bundled_cpu)
if(ATTNFUZZ_HAVE_CUDA)
  add_dependencies(attnfuzz attnfuzz_bundled_cuda)
endif()

# The program looks for the corpus where an installation has it.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/attnfuzz)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/corpus ${PROJECT_BINARY_DIR}/share/attnfuzz/corpus SYMBOLIC)
