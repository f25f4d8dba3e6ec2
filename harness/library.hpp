#pragma once

#include <string>
#include <vector>

#include "harness/runner.hpp"

namespace attnfuzz {

/// Loads a shared library into this process for good, and returns its subjects. Throws an Error that says why
/// if this release cannot run them.
std::vector<LoadedSubject> load_subjects(const std::string& path);

}  // namespace attnfuzz
