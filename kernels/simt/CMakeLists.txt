# This target has only the headers of the primitives, which are all that nvcc needs.
add_library(attnfuzz_simt INTERFACE)
add_library(attnfuzz::simt ALIAS attnfuzz_simt)
target_include_directories(attnfuzz_simt INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)

add_library(attnfuzz_simt_cpu STATIC cpu/fiber.cpp cpu/runtime.cpp cpu/scheduler.cpp cpu/tensor_core.cpp
  cpu/warp_moves.cpp)
add_library(attnfuzz::simt_cpu ALIAS attnfuzz_simt_cpu)
target_compile_features(attnfuzz_simt_cpu PUBLIC cxx_std_20)
target_link_libraries(attnfuzz_simt_cpu PUBLIC attnfuzz_simt PRIVATE $<BUILD_INTERFACE:Boost::context>)
# The back end stands in for hardware and is not the code under test, and sanitizers would slow it tenfold.
# Without -fno-trapping-math, GCC does not vectorise the conditional expressions in the tensor core's model.
target_compile_options(attnfuzz_simt_cpu PRIVATE -O3 -fno-sanitize=all -fno-trapping-math)
# The fiber switch keeps no shadow stack, so the library must not be marked as supporting one.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(attnfuzz_simt_cpu PRIVATE -fcf-protection=none)
endif()
