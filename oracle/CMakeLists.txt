add_library(attnfuzz_oracle STATIC
  accuracy.cpp
  blocked.cpp
  causes/found.cpp
  causes/panel.cpp
  causes/reading.cpp
  causes/scene.cpp
  causes/search.cpp
  causes/slips.cpp
  causes/weights.cpp
  causes/where.cpp
  causes/witness.cpp
  evaluate.cpp
  exact.cpp
  exercised.cpp
  explain.cpp
  judge.cpp
  key_cache.cpp
  magnitudes.cpp
  parallel.cpp
  product.cpp
  row_bound.cpp
  row_softmax.cpp
  score_bound.cpp
  split_model.cpp
  split_vllm.cpp)
target_link_libraries(attnfuzz_oracle PUBLIC attnfuzz_problem PRIVATE Boost::headers Threads::Threads)

# These loops need unrolling and vectorising. Fused multiply-adds only make the products more accurate.
set_source_files_properties(key_cache.cpp magnitudes.cpp row_softmax.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
set_source_files_properties(product.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast;-fno-trapping-math")
