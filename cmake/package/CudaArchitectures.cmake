include_guard(GLOBAL)

# attnfuzz_choose_cuda_architectures(), between check_language(CUDA) and enable_language(CUDA), asks for machine
# code for Ampere, Hopper and, from CUDA 12.8, both kinds of Blackwell. Other GPUs compile Hopper's PTX.
# It leaves alone a choice made with CMAKE_CUDA_ARCHITECTURES or the environment's CUDAARCHS.
function(attnfuzz_choose_cuda_architectures)
  if(DEFINED CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
    return()
  endif()
  set(chosen 80-real 90)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
  foreach(blackwell 100 120)
    if(known MATCHES "sm_${blackwell}")
      list(APPEND chosen ${blackwell}-real)
    endif()
  endforeach()
  set(CMAKE_CUDA_ARCHITECTURES ${chosen} PARENT_SCOPE)
endfunction()
