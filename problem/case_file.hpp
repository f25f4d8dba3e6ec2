// The file form of a Case: see docs/case-format.md.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "problem/case.hpp"

namespace attnfuzz {

inline constexpr const char* kCaseFormat = "attnfuzz-case";
/// The newest. A case is written as the oldest version that can hold it.
inline constexpr int kCaseVersion = 2;

/// Reads and validates. Throws an Error that names the field.
Case parse_case(std::string_view bytes);

/// As parse_case, with the path at the start of an error.
Case load_case(const std::filesystem::path& path);

/// Leaves out whatever has its default value.
std::string case_text(const Case& c);

}  // namespace attnfuzz
