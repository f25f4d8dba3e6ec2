# This file sets the languages, flags and output folders of every target.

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
# It compiles faster if it collects no garbage until it holds 1 GiB.
add_compile_options(
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-maybe-uninitialized;-Wno-restrict;--param=ggc-min-heapsize=1048576>")
# __FILE__ leaves out the checkout's path, so that ccache can reuse the objects of another checkout.
add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>)
if(ATTNFUZZ_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-Werror>)
endif()
if(ATTNFUZZ_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all;-fno-omit-frame-pointer>")
  add_link_options(-fsanitize=address,undefined)
  # This build links two dozen large programs, which lld does several times as fast as GNU ld.
  include(CheckLinkerFlag)
  check_linker_flag(CXX -fuse-ld=lld ATTNFUZZ_HAVE_LLD)
  add_link_options($<$<BOOL:${ATTNFUZZ_HAVE_LLD}>:-fuse-ld=lld>)
endif()

# The libstdc++ that manylinux promises is too old for C++20, so each binary has its own. The unwinder in libgcc_s
# stays shared, so that an exception can pass from one binary to another.
if(ATTNFUZZ_MANYLINUX)
  add_link_options(-static-libstdc++ LINKER:--as-needed LINKER:--exclude-libs,ALL)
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
  # Earlier versions of CMake do not know how to ask nvcc for C++20.
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
  endif()
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(ATTNFUZZ_HAVE_CUDA ON)
elseif(ATTNFUZZ_MANYLINUX)
  message(FATAL_ERROR "The manylinux wheel must have the GPU back end, but CMake cannot use nvcc")
else()
  message(STATUS "Building without CUDA: kernels run on the CPU back end only")
  set(ATTNFUZZ_HAVE_CUDA OFF)
endif()

# pip cannot install system packages, so a wheel's build takes the libraries that are missing into its own folder.
if(SKBUILD AND NOT ATTNFUZZ_MANYLINUX)
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/unpack-libraries ${PROJECT_BINARY_DIR}/libraries)
  if(EXISTS ${PROJECT_BINARY_DIR}/libraries/usr)
    list(APPEND CMAKE_PREFIX_PATH ${PROJECT_BINARY_DIR}/libraries/usr)
  endif()
endif()

# Most of a file's compile time goes to parsing headers and instantiating their templates, so all the files of a
# target are compiled as one. Names in unnamed namespaces must therefore differ within a target.
function(attnfuzz_compile_together)
  set_target_properties(${ARGN} PROPERTIES UNITY_BUILD ${ATTNFUZZ_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# attnfuzz_compile_with(<target> <options> <source>...) gives some of a target's sources options of their own.
# CMake would compile each such file alone, so this joins them in a second unity file.
function(attnfuzz_compile_with target options)
  set(sources ${ARGN})
  if(ATTNFUZZ_UNITY AND sources)
    set_source_files_properties(${sources} PROPERTIES HEADER_FILE_ONLY ON)
    list(TRANSFORM sources REPLACE .+ "#include \"${CMAKE_CURRENT_SOURCE_DIR}/\\0\"\n")
    list(JOIN sources "" includes)
    cmake_path(GET ARGV2 STEM first)
    set(sources ${CMAKE_CURRENT_BINARY_DIR}/Unity/${target}_${first}.cpp)
    file(CONFIGURE OUTPUT ${sources} CONTENT "@includes@" @ONLY)
    target_sources(${target} PRIVATE ${sources})
  endif()
  set_property(SOURCE ${sources} PROPERTY COMPILE_OPTIONS ${options})
endfunction()

# attnfuzz_optimise_less(<target> <level>) is for code that takes longer to optimise than to run. GCC compiles as
# fast at -Og as at -O0, because early inlining leaves less code to emit. Under sanitizers, only -O0 is fast.
function(attnfuzz_optimise_less target level)
  if(ATTNFUZZ_SANITIZE)
    set(level -O0)
  endif()
  target_compile_options(${target} PRIVATE $<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:${level}>)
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
