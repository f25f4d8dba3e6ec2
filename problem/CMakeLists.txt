add_library(attnfuzz_problem STATIC dtype.cpp)
target_include_directories(attnfuzz_problem PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(attnfuzz_problem PUBLIC fmt::fmt nlohmann_json::nlohmann_json)
