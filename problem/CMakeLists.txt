add_library(attnfuzz_problem STATIC
  accuracy_case.cpp configuration.cpp mask.cpp duration.cpp gate_file.cpp known_failure.cpp
  case_reader.cpp case_writer.cpp contract.cpp contract_file.cpp describe.cpp dtype.cpp features_used.cpp field.cpp
  json_writer.cpp layout.cpp shapes.cpp split_case.cpp split_case_file.cpp text_file.cpp validate.cpp values.cpp
  merge_case.cpp merge_contract.cpp merge_file.cpp merge_values.cpp exclusions.cpp result.cpp)
target_include_directories(attnfuzz_problem PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(attnfuzz_problem PUBLIC fmt::fmt nlohmann_json::nlohmann_json)
target_include_directories(attnfuzz_problem SYSTEM PRIVATE ${ATTNFUZZ_TOML_INCLUDE_DIR})

# Their loops make every input of every case, and need vectorising.
set_source_files_properties(dtype.cpp values.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
