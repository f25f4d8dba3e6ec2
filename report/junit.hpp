#pragma once

#include <string>

#include "problem/result/result.hpp"

namespace attnfuzz::report {

/// A test suite per subject, with a test per property, per finding and per known failure. No verdict is an
/// error.
std::string result_junit(const Result& result);

}  // namespace attnfuzz::report
