add_library(attnfuzz_oracle STATIC
  accuracy.cpp
  blocked.cpp
  causes/excess.cpp
  causes/found.cpp
  causes/lost_keys.cpp
  causes/misread_inputs.cpp
  causes/panel.cpp
  causes/reading.cpp
  causes/scene.cpp
  causes/search.cpp
  causes/slips.cpp
  causes/slips_of_arithmetic.cpp
  causes/slips_of_chunks_and_trees.cpp
  causes/weights.cpp
  causes/where.cpp
  causes/witness.cpp
  evaluate.cpp
  exact.cpp
  merge_exact.cpp # In the same batch as exact.cpp, which compiles Boost's numbers anyway.
  exercised.cpp
  explain.cpp
  gpu/oracle.cpp
  gpu/plan.cpp
  gpu/resident.cpp
  judge.cpp
  key_cache.cpp
  merge_causes.cpp
  merge_judge.cpp
  merge_row.cpp
  open_window.cpp
  parallel.cpp
  product.cpp
  row_softmax.cpp
  split_model.cpp
  split_vllm.cpp
  statistical/allowance.cpp
  statistical/key_errors.cpp
  statistical/review.cpp
  statistical/row_test.cpp
  statistical/running_sums.cpp)
target_link_libraries(attnfuzz_oracle PUBLIC attnfuzz_problem PRIVATE Boost::headers Threads::Threads)

if(ATTNFUZZ_HAVE_CUDA)
  target_sources(attnfuzz_oracle PRIVATE gpu/cuda_machine.cu)
  set_source_files_properties(gpu/cuda_machine.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  # The bound's formula calls std::min and its kin.
  set_property(SOURCE gpu/cuda_machine.cu PROPERTY COMPILE_OPTIONS --expt-relaxed-constexpr
    $<$<BOOL:${ATTNFUZZ_WERROR}>:--Werror=all-warnings>)
  set_target_properties(attnfuzz_oracle PROPERTIES CUDA_STANDARD 20)
  target_link_libraries(attnfuzz_oracle PRIVATE CUDA::cudart_static)
else()
  target_sources(attnfuzz_oracle PRIVATE gpu/cuda_absent.cpp)
endif()

# These loops need unrolling and vectorising. Fused multiply-adds only make the products more accurate.
set_source_files_properties(key_cache.cpp row_softmax.cpp
  statistical/allowance.cpp statistical/row_test.cpp statistical/running_sums.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
set_source_files_properties(product.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast;-fno-trapping-math")
