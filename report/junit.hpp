#pragma once

#include <string>

#include "problem/result/result.hpp"

namespace attnfuzz::report {

/// Each subject is a suite, with a test per property, finding and known failure. "No verdict" is an error.
std::string result_junit(const Result& result);

}  // namespace attnfuzz::report
