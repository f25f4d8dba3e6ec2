attnfuzz_add_layer(oracle attnfuzz_problem)
target_link_libraries(attnfuzz_oracle PRIVATE Boost::headers Threads::Threads)

# These loops need unrolling and vectorising. Fused multiply-adds only make the products more accurate.
attnfuzz_compile_with(attnfuzz_oracle "-O3;-fno-trapping-math" attention/cpu/key_cache.cpp attention/cpu/row_softmax.cpp
  attention/statistical/allowance.cpp attention/statistical/row_test.cpp attention/statistical/running_sums.cpp)
attnfuzz_compile_with(attnfuzz_oracle "-O3;-ffp-contract=fast;-fno-trapping-math" attention/cpu/product.cpp)
attnfuzz_compile_with(attnfuzz_oracle "-O3;-fno-trapping-math" backward/gradients.cpp backward/staging.cpp
  backward/head_runner.cpp backward/statistical.cpp backward/judge.cpp backward/causes.cpp backward/where.cpp)
attnfuzz_compile_with(attnfuzz_oracle "-O3;-ffp-contract=fast;-fno-trapping-math;-fopenmp-simd" delta/matrix.cpp
  delta/head.cpp delta/recurrent_bound.cpp delta/chunk.cpp delta/chunk_bound.cpp delta/chunk_variance.cpp)
