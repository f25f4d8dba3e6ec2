attnfuzz_add_layer(support fmt::fmt nlohmann_json::nlohmann_json)
target_include_directories(attnfuzz_support PUBLIC ${PROJECT_SOURCE_DIR})
