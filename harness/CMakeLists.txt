add_library(attnfuzz_subject INTERFACE)
add_library(attnfuzz::subject ALIAS attnfuzz_subject)
target_include_directories(attnfuzz_subject INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)

attnfuzz_add_layer(harness attnfuzz_subject attnfuzz_oracle Threads::Threads ${CMAKE_DL_LIBS})
