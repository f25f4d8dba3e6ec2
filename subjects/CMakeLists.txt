# The bundled kernels are plug-ins like anyone's. Hidden symbols keep the two builds of one source apart.
function(attnfuzz_add_bundled device)
  # Without the list of subjects, so that tests and fuzz targets can make their own.
  set(adapters attnfuzz_adapters_${device})
  add_library(${adapters} OBJECT adapter.cpp cascade.cpp decode.cpp mixed.cpp plain.cpp planner.cpp prefill.cpp
    merge.cpp ${ARGN})
  target_include_directories(${adapters} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${adapters} PUBLIC attnfuzz::subject attnfuzz::kernels_${device})
  target_link_options(${adapters} INTERFACE LINKER:--exclude-libs,ALL)

  add_library(attnfuzz_bundled_${device} MODULE bundled.cpp)
  target_link_libraries(attnfuzz_bundled_${device} PRIVATE ${adapters})
endfunction()

attnfuzz_add_bundled(cpu seed_schedule.cpp)
if(ATTNFUZZ_HAVE_CUDA)
  attnfuzz_add_bundled(cuda)
  target_link_libraries(attnfuzz_adapters_cuda PUBLIC CUDA::cudart_static)
endif()
