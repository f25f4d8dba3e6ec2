add_library(attnfuzz_recording STATIC
  array.cpp bytes.cpp files.cpp given.cpp metadata.cpp npy.cpp npz.cpp pickles.cpp safetensors.cpp zip.cpp
  arrangement.cpp descales.cpp extend.cpp fp8.cpp grid.cpp lengths.cpp mask.cpp merge.cpp numbers.cpp operands.cpp
  recording.cpp rivals.cpp roles.cpp settings.cpp tree.cpp)
target_link_libraries(attnfuzz_recording PUBLIC attnfuzz_oracle PRIVATE ZLIB::ZLIB)
