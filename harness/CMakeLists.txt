add_library(attnfuzz_subject INTERFACE)
add_library(attnfuzz::subject ALIAS attnfuzz_subject)
target_include_directories(attnfuzz_subject INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)

add_library(attnfuzz_harness STATIC
  bitwise.cpp buffer.cpp channel.cpp cpu_device.cpp interrupt.cpp invoke.cpp judging.cpp library.cpp
  logical.cpp merge_call.cpp observed.cpp process.cpp protocol.cpp rows.cpp runner.cpp sampling.cpp sanitizer.cpp
  serve.cpp split_call.cpp stage.cpp worker.cpp files_read.cpp gpu_code.cpp machine_trouble.cpp outside_signals.cpp)
target_link_libraries(attnfuzz_harness
  PUBLIC attnfuzz_subject attnfuzz_problem attnfuzz_oracle
  PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(ATTNFUZZ_HAVE_CUDA)
  target_sources(attnfuzz_harness PRIVATE cuda_device.cpp cuda_memory.cpp cuda_values.cu)
  set_source_files_properties(cuda_values.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  set_property(SOURCE cuda_values.cu PROPERTY COMPILE_OPTIONS --expt-relaxed-constexpr
    $<$<BOOL:${ATTNFUZZ_WERROR}>:--Werror=all-warnings>)
  set_target_properties(attnfuzz_harness PROPERTIES CUDA_STANDARD 20)
  target_link_libraries(attnfuzz_harness PRIVATE CUDA::cudart_static)
else()
  target_sources(attnfuzz_harness PRIVATE cuda_absent.cpp)
endif()
