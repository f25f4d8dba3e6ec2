attnfuzz_add_layer(problem attnfuzz_support)
target_include_directories(attnfuzz_problem SYSTEM PRIVATE ${ATTNFUZZ_TOML_INCLUDE_DIR})

# The loops in these files make every input of every case, so they are vectorised.
attnfuzz_compile_with(attnfuzz_problem "-O3;-fno-trapping-math" tensor/dtype.cpp attention/values.cpp)
