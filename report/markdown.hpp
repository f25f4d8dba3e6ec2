#pragma once

#include <string>

#include "problem/result/result.hpp"

namespace attnfuzz::report {

/// A summary for a pull request: the verdict, a row per subject, and each finding with its case.
std::string result_markdown(const Result& result);

}  // namespace attnfuzz::report
