# The bundled kernels are plug-ins like anyone's. Hidden symbols keep the two builds of one source apart.
function(attnfuzz_add_bundled device)
  # The adapters leave out the list of subjects, so that tests and fuzz targets can make their own.
  set(adapters attnfuzz_adapters_${device})
  add_library(${adapters} OBJECT adapter.cpp backward.cpp cascade.cpp decode.cpp mixed.cpp plain.cpp planner.cpp prefill.cpp
    delta.cpp merge.cpp serving.cpp ${ARGN})
  attnfuzz_compile_together(${adapters})
  target_include_directories(${adapters} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${adapters} PUBLIC attnfuzz::subject attnfuzz::kernels_${device})
  target_link_options(${adapters} INTERFACE LINKER:--exclude-libs,ALL)

  add_library(attnfuzz_bundled_${device} MODULE bundled.cpp)
  target_link_libraries(attnfuzz_bundled_${device} PRIVATE ${adapters})
endfunction()

# This file uses some of the private names that another adapter uses.
set_source_files_properties(mixed.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
attnfuzz_add_bundled(cpu seed_schedule.cpp)
if(ATTNFUZZ_HAVE_CUDA)
  attnfuzz_add_bundled(cuda)
  target_link_libraries(attnfuzz_adapters_cuda PUBLIC CUDA::cudart_static)
endif()
