# Languages, flags and output folders shared by every target.

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The build tree has the shape of an installation, so the program finds its plug-ins the same way in both.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/attnfuzz)

# Without -ffp-contract=off, generated values would depend on whether the processor has a fused multiply-add.
# A switch that leaves out a number format or another enumerator is always an error.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Werror=switch;-Wextra;-Wshadow;-Wno-missing-field-initializers;-ffp-contract=off>")
# GCC gives these two warnings wrongly for moves of a std::variant, and for a literal added to a std::string.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-maybe-uninitialized;-Wno-restrict>")
if(ATTNFUZZ_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-Werror>)
endif()
if(ATTNFUZZ_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all;-fno-omit-frame-pointer>")
  add_link_options(-fsanitize=address,undefined)
endif()

if(ATTNFUZZ_CUDA)
  # The Toolkit's installer does not put nvcc on the PATH.
  set(ENV{PATH} "$ENV{PATH}:/usr/local/cuda/bin")
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(ATTNFUZZ_CUDA AND CMAKE_CUDA_COMPILER)
  include(${CMAKE_CURRENT_LIST_DIR}/package/CudaArchitectures.cmake)
  attnfuzz_choose_cuda_architectures()
  enable_language(CUDA)
  find_package(CUDAToolkit 12 REQUIRED)
  # Earlier versions do not know how to ask nvcc for C++20.
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
  endif()
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(ATTNFUZZ_HAVE_CUDA ON)
else()
  message(STATUS "Building without CUDA: kernels run on the CPU back end only")
  set(ATTNFUZZ_HAVE_CUDA OFF)
endif()

# pip cannot install system packages, so a wheel's build takes the libraries that are missing into its own folder.
if(SKBUILD)
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/unpack-libraries ${PROJECT_BINARY_DIR}/libraries)
  if(EXISTS ${PROJECT_BINARY_DIR}/libraries/usr)
    list(APPEND CMAKE_PREFIX_PATH ${PROJECT_BINARY_DIR}/libraries/usr)
  endif()
endif()

# Most of a file's compile time goes to its headers, so the files of a target are compiled several at a time.
# Names in unnamed namespaces must therefore differ within a target.
function(attnfuzz_compile_together)
  set_target_properties(${ARGN} PROPERTIES UNITY_BUILD ${ATTNFUZZ_UNITY} UNITY_BUILD_BATCH_SIZE 12)
endfunction()

# attnfuzz_add_layer(<name> <library>...) builds all sources below the current folder as attnfuzz_<name>. Files
# named cuda_* need the CUDA Toolkit, and those named cuda_absent.cpp take their place without it.
function(attnfuzz_add_layer name)
  set(target attnfuzz_${name})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
  if(ATTNFUZZ_HAVE_CUDA)
    list(FILTER sources EXCLUDE REGEX "/cuda_absent[.]cpp$")
  else()
    list(FILTER sources EXCLUDE REGEX "/cuda_[a-z_]*[.](cu|cpp)$")
    file(GLOB_RECURSE stand_ins cuda_absent.cpp)
    list(APPEND sources ${stand_ins})
  endif()
  add_library(${target} STATIC ${sources})
  target_link_libraries(${target} PUBLIC ${ARGN})
  attnfuzz_compile_together(${target})

  list(FILTER sources INCLUDE REGEX "[.]cu$")
  if(sources)
    # Code that is shared with the host calls std::min and other constexpr functions.
    set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
      COMPILE_OPTIONS "--expt-relaxed-constexpr;$<$<BOOL:${ATTNFUZZ_WERROR}>:--Werror=all-warnings>")
    set_target_properties(${target} PROPERTIES CUDA_STANDARD 20)
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  endif()
endfunction()
