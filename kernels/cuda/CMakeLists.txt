# The CUDA build has a folder of its own, because CMake gives a source file one language per folder.
add_library(attnfuzz_kernels_cuda STATIC ${ATTNFUZZ_KERNEL_SOURCES})
add_library(attnfuzz::kernels_cuda ALIAS attnfuzz_kernels_cuda)
target_include_directories(attnfuzz_kernels_cuda PUBLIC $<BUILD_INTERFACE:${ATTNFUZZ_KERNEL_INCLUDE_DIR}>)
target_link_libraries(attnfuzz_kernels_cuda PRIVATE attnfuzz_simt CUDA::cudart_static)
target_compile_options(attnfuzz_kernels_cuda PRIVATE $<$<BOOL:${ATTNFUZZ_WERROR}>:--Werror=all-warnings>)
set_target_properties(attnfuzz_kernels_cuda PROPERTIES CUDA_STANDARD 20)

# Only sm_90a has wgmma, and older versions of CMake cannot name that architecture.
add_library(attnfuzz_kernels_hopper OBJECT ../hopper/persistent/persistent.cu ../hopper/latent/dense.cu
  ../hopper/latent/sparse.cu ../hopper/backward/backward.cu)
target_include_directories(attnfuzz_kernels_hopper PRIVATE ${ATTNFUZZ_KERNEL_INCLUDE_DIR})
target_link_libraries(attnfuzz_kernels_hopper PRIVATE attnfuzz_simt)
target_compile_options(attnfuzz_kernels_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a
  $<$<BOOL:${ATTNFUZZ_WERROR}>:--Werror=all-warnings>)
set_target_properties(attnfuzz_kernels_hopper PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF)

add_library(attnfuzz_kernels_no_hopper OBJECT hopper_absent.cpp)
target_include_directories(attnfuzz_kernels_no_hopper PRIVATE ${ATTNFUZZ_KERNEL_INCLUDE_DIR})
if(ATTNFUZZ_HOPPER)
  target_sources(attnfuzz_kernels_cuda PRIVATE $<TARGET_OBJECTS:attnfuzz_kernels_hopper>)
else()
  target_sources(attnfuzz_kernels_cuda PRIVATE $<TARGET_OBJECTS:attnfuzz_kernels_no_hopper>)
endif()
