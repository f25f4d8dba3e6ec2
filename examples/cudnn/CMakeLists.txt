cmake_minimum_required(VERSION 3.22)
set(CMAKE_CUDA_ARCHITECTURES 80 CACHE STRING "GPUs to build the adapter's own small kernel for")
project(cudnn_subject LANGUAGES CXX CUDA)

find_package(attnfuzz 0.1 REQUIRED)
find_package(CUDAToolkit 12 REQUIRED)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h REQUIRED)
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${CUDAToolkit_LIBRARY_DIR} REQUIRED)

attnfuzz_add_subject(cudnn_paged
  SOURCES adapter.cu attention_graph.cpp
  LIBRARIES ${CUDNN_LIBRARY} CUDA::cudart_static CUDA::nvrtc)
target_include_directories(cudnn_paged SYSTEM PRIVATE ${CUDNN_FRONTEND_INCLUDE_DIR} ${CUDNN_INCLUDE_DIR})
target_compile_definitions(cudnn_paged PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
# Not a compile feature, since CMake before 3.25.2 cannot ask nvcc for C++20.
target_compile_options(cudnn_paged PRIVATE -std=c++20)
