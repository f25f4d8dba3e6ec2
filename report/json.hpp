// The result as JSON. See docs/reference/commands.md.
#pragma once

#include <string>

#include "problem/result/result.hpp"

namespace attnfuzz::report {

inline constexpr int kResultVersion = 1;

std::string result_json(const Result& result);

}  // namespace attnfuzz::report
