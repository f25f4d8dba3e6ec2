# Headers only, so that they fit whichever GoogleTest a project has.
add_library(attnfuzz_gtest INTERFACE)
target_compile_features(attnfuzz_gtest INTERFACE cxx_std_17)
target_compile_definitions(attnfuzz_gtest INTERFACE
  "$<INSTALL_INTERFACE:ATTNFUZZ_PROGRAM=\"$<INSTALL_PREFIX>/bin/attnfuzz\">")
target_link_libraries(attnfuzz_gtest INTERFACE $<INSTALL_INTERFACE:GTest::gtest>)
