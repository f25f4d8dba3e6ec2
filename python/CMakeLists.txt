# The extension uses the stable ABI only if the wheel's `py-api` asks for it, and the interpreter is 3.12 or later.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
  set(suffix -abi3)
endif()
if(NOT nanobind_DIR)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(nanobind 2.10 CONFIG REQUIRED)

nanobind_add_module(attnfuzz_python ${abi} NB_SUPPRESS_WARNINGS NOMINSIZE src/attention/oracle.cpp
  src/attention/steps.cpp src/backward/oracle.cpp src/delta.cpp src/merge.cpp src/module.cpp src/planner.cpp src/subject.cpp
  src/tensor.cpp)
target_link_libraries(attnfuzz_python PRIVATE attnfuzz_harness attnfuzz_recording attnfuzz_report)
target_compile_options(nanobind-static${suffix} PRIVATE -w)
# Hide the static CUDA runtime's symbols, so that PyTorch and JAX in the same process keep using their own runtimes.
target_link_options(attnfuzz_python PRIVATE LINKER:--exclude-libs,ALL)

# In the build tree the package is made of links, so that edits to the source need no build.
set(package ${PROJECT_BINARY_DIR}/python/attnfuzz)
set_target_properties(attnfuzz_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB parts CONFIGURE_DEPENDS attnfuzz/*.* attnfuzz/_[a-z]* attnfuzz/ready)
foreach(part IN LISTS parts ITEMS ${PROJECT_BINARY_DIR}/bin)
  cmake_path(GET part FILENAME name)
  file(CREATE_LINK ${part} ${package}/${name} SYMBOLIC)
endforeach()

if(SKBUILD)
  # The package is the installation's prefix.
  install(TARGETS attnfuzz_python LIBRARY DESTINATION . COMPONENT runtime)
else()
  install(TARGETS attnfuzz_python LIBRARY DESTINATION python/attnfuzz)
  install(DIRECTORY attnfuzz DESTINATION python PATTERN __pycache__ EXCLUDE)
endif()

# A wheel carries fmt and libzip, which not every machine has. For the manylinux wheel, auditwheel sees to that.
if(SKBUILD AND NOT ATTNFUZZ_MANYLINUX)
  set_target_properties(attnfuzz_python PROPERTIES INSTALL_RPATH $ORIGIN/lib)
  set_target_properties(attnfuzz PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
  get_target_property(fmt_type fmt::fmt TYPE)
  if(fmt_type STREQUAL SHARED_LIBRARY)
    install(FILES $<TARGET_FILE:fmt::fmt> DESTINATION lib RENAME $<TARGET_SONAME_FILE_NAME:fmt::fmt>
      COMPONENT runtime)
  endif()
  file(REAL_PATH ${ATTNFUZZ_ZIP_LIBRARY} libzip)
  if(libzip MATCHES "libzip[.]so[.][0-9]+")
    install(FILES ${libzip} DESTINATION lib RENAME ${CMAKE_MATCH_0} COMPONENT runtime)
  endif()
endif()
