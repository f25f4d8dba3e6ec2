attnfuzz_add_test(oracle_test
  SOURCES
    agreement_test.cpp
    call.cpp
    causes_test.cpp planted_test.cpp
    climb.cpp
    climb_test.cpp
    definition_test.cpp
    dense_mask_test.cpp
    exercised_test.cpp
    flash_model.cpp
    hostile.cpp
    judge_test.cpp
    misread.cpp
    product_test.cpp
    recording.cpp
    recordings_test.cpp
    sharpness_test.cpp
    soundness_test.cpp
    split_model_test.cpp
  LIBRARIES attnfuzz_kernels_cpu attnfuzz_oracle attnfuzz_recording rapidcheck)
