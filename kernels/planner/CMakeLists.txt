add_library(attnfuzz_planner STATIC
  checks.cpp page_table.cpp plan.cpp plan_mixed.cpp reorder.cpp reshape.cpp slice.cpp split.cpp)
add_library(attnfuzz::planner ALIAS attnfuzz_planner)
target_compile_features(attnfuzz_planner PUBLIC cxx_std_20)
target_include_directories(attnfuzz_planner PUBLIC $<BUILD_INTERFACE:${ATTNFUZZ_KERNEL_INCLUDE_DIR}>)
