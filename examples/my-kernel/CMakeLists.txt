cmake_minimum_required(VERSION 3.22)
project(my_kernel LANGUAGES CXX)

find_package(attnfuzz 0.1 REQUIRED)

# The GPU build is optional. The primitives need sm_80 or later.
include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  attnfuzz_choose_cuda_architectures()
  enable_language(CUDA)
endif()

attnfuzz_add_subject(mine SOURCES kernel.cu adapter.cpp SIMT FUZZ)

enable_testing()
attnfuzz_add_check(mine_on_cpu mine --device cpu --cases 100)

attnfuzz_add_subject(mine_wrong SOURCES kernel.cu adapter.cpp SIMT)
target_compile_definitions(mine_wrong PRIVATE MINE_PLANT_FAULT)

find_package(GTest REQUIRED)
add_executable(my_tests kernel_test.cpp library_test.cpp)
target_link_libraries(my_tests PRIVATE attnfuzz::gtest attnfuzz::kernels_cpu GTest::gtest_main)
target_compile_definitions(my_tests PRIVATE
  MINE="$<TARGET_FILE:mine>" MINE_WRONG="$<TARGET_FILE:mine_wrong>" CASES="${PROJECT_SOURCE_DIR}/cases")
add_dependencies(my_tests mine mine_wrong)
include(GoogleTest)
gtest_discover_tests(my_tests DISCOVERY_MODE PRE_TEST)
