# This file says what `cmake --install` lays out. No installed file names the prefix, so an installation can move.
# The folders are not GNUInstallDirs', because the program looks for its plug-ins in ../lib/attnfuzz.
# A wheel takes only the component `runtime`.

include(CMakePackageConfigHelpers)
add_subdirectory(${PROJECT_SOURCE_DIR}/gtest ${PROJECT_BINARY_DIR}/gtest)

set(package lib/cmake/attnfuzz)
set(plug_ins attnfuzz_bundled_cpu)
set(libraries subject simt simt_cpu kernels_cpu planner gtest)
if(ATTNFUZZ_HAVE_CUDA)
  list(APPEND plug_ins attnfuzz_bundled_cuda)
  list(APPEND libraries kernels_cuda)
endif()

install(TARGETS attnfuzz EXPORT attnfuzz RUNTIME DESTINATION bin COMPONENT runtime)
install(TARGETS ${plug_ins} LIBRARY DESTINATION lib/attnfuzz COMPONENT runtime)
foreach(library IN LISTS libraries)
  set_target_properties(attnfuzz_${library} PROPERTIES EXPORT_NAME ${library})
  install(TARGETS attnfuzz_${library} EXPORT attnfuzz ARCHIVE DESTINATION lib INCLUDES DESTINATION include)
endforeach()

# The CPU back end works only with the Boost.Context that it was compiled with, so that library is installed too.
install(FILES $<TARGET_FILE:Boost::context> DESTINATION lib RENAME libattnfuzz_boost_context.a)
set_property(TARGET attnfuzz_simt_cpu APPEND PROPERTY
  INTERFACE_LINK_LIBRARIES $<INSTALL_INTERFACE:$<INSTALL_PREFIX>/lib/libattnfuzz_boost_context.a>)

# `attnfuzz --include-dir` names this folder, so the build tree has it too.
install(DIRECTORY harness/include/ DESTINATION include COMPONENT runtime)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/harness/include ${PROJECT_BINARY_DIR}/include SYMBOLIC)
install(DIRECTORY gtest/include/ kernels/include/ kernels/simt/include/ DESTINATION include)
install(DIRECTORY corpus/cases DESTINATION share/attnfuzz/corpus COMPONENT runtime)
install(DIRECTORY corpus/fuzz DESTINATION share/attnfuzz/corpus)
install(DIRECTORY examples DESTINATION share/attnfuzz COMPONENT runtime
  REGEX "/examples/[^/]+/(build[^/]*|attnfuzz-out|__pycache__)$" EXCLUDE)
install(FILES LICENSE DESTINATION share/doc/attnfuzz)

install(EXPORT attnfuzz NAMESPACE attnfuzz:: FILE attnfuzzTargets.cmake DESTINATION ${package})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/attnfuzzConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(DIRECTORY cmake/package/ DESTINATION ${package})
install(FILES ${PROJECT_BINARY_DIR}/attnfuzzConfigVersion.cmake subjects/seed_schedule.cpp
  DESTINATION ${package})
