add_library(attnfuzz_report STATIC escaping.cpp explanation.cpp html.cpp json.cpp junit.cpp markdown.cpp pictures.cpp scope.cpp text.cpp)
target_compile_definitions(attnfuzz_report PUBLIC ATTNFUZZ_VERSION="${PROJECT_VERSION}")
target_link_libraries(attnfuzz_report PUBLIC attnfuzz_problem)
