attnfuzz_add_layer(driver attnfuzz_json_edits attnfuzz_properties attnfuzz_recording attnfuzz_report)
attnfuzz_optimise_less(attnfuzz_driver -Og)
target_compile_definitions(attnfuzz_driver PRIVATE ATTNFUZZ_HOPPER=$<IF:$<BOOL:${ATTNFUZZ_HOPPER}>,true,false>)
