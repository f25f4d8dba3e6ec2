attnfuzz_add_layer(report attnfuzz_problem)
target_compile_definitions(attnfuzz_report PUBLIC ATTNFUZZ_VERSION="${PROJECT_VERSION}")
attnfuzz_optimise_less(attnfuzz_report -Og)
