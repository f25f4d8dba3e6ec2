attnfuzz_add_layer(oracle attnfuzz_problem)
target_link_libraries(attnfuzz_oracle PRIVATE Boost::headers Threads::Threads)

# These loops need unrolling and vectorising. Fused multiply-adds only make the products more accurate.
set_source_files_properties(attention/cpu/key_cache.cpp attention/cpu/row_softmax.cpp
  attention/statistical/allowance.cpp attention/statistical/row_test.cpp attention/statistical/running_sums.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
set_source_files_properties(attention/cpu/product.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=fast;-fno-trapping-math")
