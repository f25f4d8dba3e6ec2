add_library(attnfuzz_recording STATIC
  # Files and their formats.
  array.cpp bytes.cpp files.cpp folders.cpp formats.cpp given.cpp metadata.cpp npy.cpp npz.cpp pickle.cpp
  pickled_arrays.cpp pickled_files.cpp safetensors.cpp zip.cpp
  # What the arrays and keys mean.
  arrangement.cpp calls.cpp casting.cpp descales.cpp extend.cpp fp8.cpp grid.cpp lengths.cpp mask.cpp merge.cpp
  numbers.cpp operands.cpp recording.cpp rivals.cpp roles.cpp settings.cpp tree.cpp unknown.cpp
  # Verdicts.
  doubts.cpp judge.cpp judge_merge.cpp)
target_link_libraries(attnfuzz_recording PUBLIC attnfuzz_oracle PRIVATE ZLIB::ZLIB)
