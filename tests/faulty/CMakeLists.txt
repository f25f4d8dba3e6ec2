add_custom_target(attnfuzz_faulty)

function(attnfuzz_add_faulty name source library)
  add_library(${name} MODULE ${source})
  target_link_libraries(${name} PRIVATE ${library})
  set_target_properties(${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${ATTNFUZZ_TEST_SUBJECTS}
    C_STANDARD 99 C_EXTENSIONS OFF CUDA_STANDARD 17)
  add_dependencies(attnfuzz_faulty ${name})
endfunction()

attnfuzz_add_faulty(faulty_cpu on_cpu.cpp attnfuzz_adapters_cpu)
attnfuzz_add_faulty(faulty_serving serving.cpp attnfuzz_adapters_cpu)
attnfuzz_add_faulty(troubled troubled.cpp attnfuzz_adapters_cpu)
attnfuzz_add_faulty(faulty_merges merges.cpp attnfuzz::subject)
target_include_directories(faulty_merges PRIVATE ${PROJECT_SOURCE_DIR})
attnfuzz_add_faulty(newer_interface newer_interface.c attnfuzz::subject)
if(ATTNFUZZ_HAVE_CUDA)
  attnfuzz_add_faulty(faulty_cuda on_cuda.cu attnfuzz_adapters_cuda)
endif()
