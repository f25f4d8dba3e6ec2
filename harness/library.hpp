// Loading a subject's shared library into this process.
#pragma once

#include <string>
#include <vector>

#include "harness/runner.hpp"

namespace attnfuzz {

/// The library's subjects, which stay loaded for good. Throws an Error that says why the file is not a
/// library of subjects that this release can run.
std::vector<LoadedSubject> load_subjects(const std::string& path);

}  // namespace attnfuzz
