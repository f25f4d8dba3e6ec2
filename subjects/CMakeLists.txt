# The bundled kernels are plug-ins like anyone's. Hidden symbols keep the two builds of one source apart.
function(attnfuzz_add_bundled device)
  set(target attnfuzz_bundled_${device})
  add_library(${target} MODULE adapter.cpp bundled.cpp decode.cpp plain.cpp prefill.cpp ${ARGN})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE attnfuzz::subject attnfuzz::kernels_${device})
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
endfunction()

attnfuzz_add_bundled(cpu seed_schedule.cpp)
if(ATTNFUZZ_HAVE_CUDA)
  attnfuzz_add_bundled(cuda)
endif()
