# This file defines attnfuzz_add_subject() and attnfuzz_add_check(), which docs/reference/c-interface.md describes.
include_guard(GLOBAL)

# attnfuzz_add_subject(<name> SOURCES <file>... [LIBRARIES <item>...] [SIMT [FUZZ]])
function(attnfuzz_add_subject name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "SIMT;FUZZ" "" "SOURCES;LIBRARIES")
  set(this "attnfuzz_add_subject(${name})")
  if(DEFINED ARG_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "${this} does not know the arguments: ${ARG_UNPARSED_ARGUMENTS}")
  elseif(NOT ARG_SOURCES)
    message(FATAL_ERROR "${this} needs SOURCES")
  elseif(ARG_FUZZ AND NOT ARG_SIMT)
    message(FATAL_ERROR "${this}: FUZZ needs SIMT, since coverage cannot see into device code")
  elseif(ARG_SIMT AND NOT CMAKE_CXX_COMPILER_LOADED)
    message(FATAL_ERROR "${this}: SIMT needs the language CXX in project()")
  endif()

  _attnfuzz_add_plug_in(${name} ${ARG_LIBRARIES})
  if(NOT ARG_SIMT)
    _attnfuzz_add_ordinary_sources(${name} ${ARG_SOURCES})
    return()
  endif()

  _attnfuzz_add_build(${name}_on_cpu ${name} CPU "${ARG_SOURCES}" "${ARG_LIBRARIES}")
  _attnfuzz_add_cpu_back_end(${name})
  if(CMAKE_CUDA_COMPILER_LOADED)
    _attnfuzz_add_build(${name}_on_cuda ${name} CUDA "${ARG_SOURCES}" "${ARG_LIBRARIES}")
    _attnfuzz_join_builds(${name})
  else()
    message(STATUS "${name} gets no GPU build, since the project has not enabled the language CUDA")
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${name}_on_cpu>)
  endif()

  if(ARG_FUZZ AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    _attnfuzz_add_fuzz_build(${name} "${ARG_SOURCES}" "${ARG_LIBRARIES}")
  elseif(ARG_FUZZ)
    message(STATUS "${name}_fuzz is not built, since the C++ compiler is not clang")
  endif()
endfunction()

# attnfuzz_add_check(<test name> <subject's target> [<option of attnfuzz check>...])
function(attnfuzz_add_check test subject)
  add_test(NAME ${test} COMMAND attnfuzz::attnfuzz check $<TARGET_FILE:${subject}> ${ARGN})
endfunction()

function(_attnfuzz_add_plug_in name)
  add_library(${name} MODULE)
  target_link_libraries(${name} PRIVATE attnfuzz::subject ${ARGN})
  # Unlike -fvisibility, this also hides what comes from static libraries and from the standard's templates.
  target_link_options(${name} PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map")
endfunction()

function(_attnfuzz_add_ordinary_sources name)
  target_sources(${name} PRIVATE ${ARGN})
  if(NOT "${ARGN}" MATCHES "\\.cu(;|$)")
    return()
  elseif(NOT CMAKE_CUDA_COMPILER_LOADED)
    # CMake would silently leave the file out.
    message(FATAL_ERROR "attnfuzz_add_subject(${name}): a .cu file needs SIMT, or the language CUDA in project()")
  endif()
  target_compile_definitions(${name} PRIVATE ATTNFUZZ_SUBJECT_DEVICE=ATTNFUZZ_CUDA)
endfunction()

function(_attnfuzz_add_cpu_back_end name)
  target_sources(${name} PRIVATE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/seed_schedule.cpp")
  target_link_libraries(${name} PRIVATE attnfuzz::simt_cpu)
endfunction()

# CMake gives a file one language for all targets of a folder, so each build compiles files of its own that
# include the sources.
function(_attnfuzz_wrap_sources target suffix sources)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    if(NOT source MATCHES "\\.(h|hh|hpp|hxx|cuh|inc|inl)$")
      cmake_path(GET source STEM stem)
      string(MD5 hash "${source}")
      string(SUBSTRING ${hash} 0 8 hash)
      set(wrapper "${CMAKE_CURRENT_BINARY_DIR}/${target}.sources/${stem}-${hash}.${suffix}")
      file(CONFIGURE OUTPUT "${wrapper}" CONTENT "#include \"@source@\"\n" @ONLY)
      target_sources(${target} PRIVATE "${wrapper}")
    endif()
  endforeach()
endfunction()

# This compiles the sources for one device, with whatever the project sets on the target `subject`.
function(_attnfuzz_add_build target subject device sources libraries)
  add_library(${target} OBJECT)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  foreach(property COMPILE_DEFINITIONS COMPILE_OPTIONS INCLUDE_DIRECTORIES)
    set_property(TARGET ${target} APPEND PROPERTY ${property} $<TARGET_PROPERTY:${subject},${property}>)
  endforeach()
  target_compile_definitions(${target} PRIVATE ATTNFUZZ_SUBJECT_DEVICE=ATTNFUZZ_${device})
  target_link_libraries(${target} PRIVATE attnfuzz::subject attnfuzz::simt ${libraries})

  if(device STREQUAL "CPU")
    _attnfuzz_wrap_sources(${target} cpp "${sources}")
    target_compile_features(${target} PRIVATE cxx_std_20)
    return()
  endif()
  _attnfuzz_wrap_sources(${target} cu "${sources}")
  # Earlier versions of CMake do not know how to ask nvcc for C++20.
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    set_property(TARGET ${target} PROPERTY CUDA_STANDARD)
    target_compile_options(${target} PRIVATE -std=c++20)
  else()
    target_compile_features(${target} PRIVATE cuda_std_20)
  endif()
endfunction()

# If both builds define an inline function or a template, the linker keeps one copy, and a check "on the GPU"
# could then pass on CPU code. So the CPU build becomes one object whose symbols are all local but one.
function(_attnfuzz_join_builds name)
  find_program(ATTNFUZZ_GNU_LD NAMES ld.bfd ld REQUIRED)
  find_program(ATTNFUZZ_OBJCOPY NAMES objcopy REQUIRED)
  mark_as_advanced(ATTNFUZZ_GNU_LD ATTNFUZZ_OBJCOPY)
  target_compile_definitions(${name}_on_cpu PRIVATE attnfuzz_subject=subjects_on_cpu)
  target_compile_definitions(${name}_on_cuda PRIVATE attnfuzz_subject=subjects_on_cuda)
  # objcopy can make neither bytecode's symbols local nor g++'s "unique" ones.
  target_compile_options(${name}_on_cpu PRIVATE -fno-lto $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)

  set(sealed "${CMAKE_CURRENT_BINARY_DIR}/${name}_on_cpu.sources/sealed$<CONFIG>.o")
  add_custom_command(OUTPUT "${sealed}"
    COMMAND "${ATTNFUZZ_GNU_LD}" -r --force-group-allocation -o "${sealed}" $<TARGET_OBJECTS:${name}_on_cpu>
    COMMAND "${ATTNFUZZ_OBJCOPY}" --keep-global-symbol=subjects_on_cpu "${sealed}"
    DEPENDS ${name}_on_cpu $<TARGET_OBJECTS:${name}_on_cpu>
    COMMENT "Sealing the CPU build of ${name}"
    COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(${name} PRIVATE
    "${sealed}" $<TARGET_OBJECTS:${name}_on_cuda> "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/both_devices.cpp")
endfunction()

# The library is linked without the sanitizers' flags, so that it uses the runtimes of the program that loads it.
function(_attnfuzz_add_fuzz_build name sources libraries)
  _attnfuzz_add_build(${name}_instrumented ${name} CPU "${sources}" "${libraries}")
  target_compile_options(${name}_instrumented PRIVATE
    -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g)
  _attnfuzz_add_plug_in(${name}_fuzz ${libraries})
  _attnfuzz_add_cpu_back_end(${name}_fuzz)
  target_sources(${name}_fuzz PRIVATE $<TARGET_OBJECTS:${name}_instrumented>)
endfunction()
