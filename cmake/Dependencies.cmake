# Third-party libraries. ./run installs them on Debian and Ubuntu.

find_package(Threads REQUIRED)
set(Boost_USE_STATIC_LIBS ON)
find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS context)
find_package(CLI11 2 CONFIG REQUIRED)
find_package(fmt 8 CONFIG REQUIRED)
find_package(nlohmann_json 3.10 CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)
# As headers only: the package's target would add a shared library for every installation to carry.
find_path(ATTNFUZZ_TOML_INCLUDE_DIR toml++/toml.h REQUIRED)

# For .npz files. Linked statically, so that an installation needs neither.
find_path(ATTNFUZZ_MINIZIP_INCLUDE_DIR minizip/unzip.h REQUIRED)
find_library(ATTNFUZZ_MINIZIP_LIBRARY NAMES libminizip.a minizip REQUIRED)
find_library(ATTNFUZZ_ZLIB_LIBRARY NAMES libz.a z REQUIRED)
add_library(attnfuzz_minizip INTERFACE IMPORTED)
target_include_directories(attnfuzz_minizip INTERFACE ${ATTNFUZZ_MINIZIP_INCLUDE_DIR})
target_link_libraries(attnfuzz_minizip INTERFACE ${ATTNFUZZ_MINIZIP_LIBRARY} ${ATTNFUZZ_ZLIB_LIBRARY})
