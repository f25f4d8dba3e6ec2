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
# Static where CMake can ask for that, so that an installation does not need it.
set(ZLIB_USE_STATIC_LIBS ON)
find_package(ZLIB REQUIRED)
