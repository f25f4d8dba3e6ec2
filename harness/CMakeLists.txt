add_library(attnfuzz_subject INTERFACE)
add_library(attnfuzz::subject ALIAS attnfuzz_subject)
target_include_directories(attnfuzz_subject INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)

add_library(attnfuzz_harness STATIC
  bitwise.cpp buffer.cpp channel.cpp cpu_device.cpp interrupt.cpp invoke.cpp library.cpp logical.cpp
  observed.cpp process.cpp protocol.cpp rows.cpp runner.cpp sampling.cpp sanitizer.cpp serve.cpp
  split_call.cpp stage.cpp worker.cpp)
target_link_libraries(attnfuzz_harness
  PUBLIC attnfuzz_subject attnfuzz_problem attnfuzz_oracle
  PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(ATTNFUZZ_HAVE_CUDA)
  target_sources(attnfuzz_harness PRIVATE cuda_device.cpp cuda_memory.cpp)
  target_link_libraries(attnfuzz_harness PRIVATE CUDA::cudart_static)
else()
  target_sources(attnfuzz_harness PRIVATE cuda_absent.cpp)
endif()
