# Third-party libraries. ./run installs them on Debian and Ubuntu.

find_package(Threads REQUIRED)
# conda-forge, from which the manylinux wheel is built, has no static Boost.
if(NOT ATTNFUZZ_MANYLINUX)
  set(Boost_USE_STATIC_LIBS ON)
endif()
find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS context)
find_package(CLI11 2 CONFIG REQUIRED)
if(ATTNFUZZ_MANYLINUX)
  # A shared fmt would need a shared libstdc++, so only its headers are used.
  find_path(ATTNFUZZ_FMT_INCLUDE_DIR fmt/format.h REQUIRED)
  add_library(fmt::fmt INTERFACE IMPORTED)
  target_include_directories(fmt::fmt INTERFACE ${ATTNFUZZ_FMT_INCLUDE_DIR})
  target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)
else()
  find_package(fmt 8 CONFIG REQUIRED)
endif()
find_package(nlohmann_json 3.10 CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)
# Only the headers of toml++ are used, because its target would add a shared library to every installation.
find_path(ATTNFUZZ_TOML_INCLUDE_DIR toml++/toml.h REQUIRED)
# zlib is linked statically where CMake supports that.
set(ZLIB_USE_STATIC_LIBS ON)
find_package(ZLIB REQUIRED)
# The CMake package of libzip is not used: on Debian 12 it fails unless libzip's programs are installed too.
find_path(ATTNFUZZ_ZIP_INCLUDE_DIR zip.h REQUIRED)
find_library(ATTNFUZZ_ZIP_LIBRARY zip REQUIRED)
add_library(libzip::zip UNKNOWN IMPORTED)
set_target_properties(libzip::zip PROPERTIES
  IMPORTED_LOCATION ${ATTNFUZZ_ZIP_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${ATTNFUZZ_ZIP_INCLUDE_DIR})
