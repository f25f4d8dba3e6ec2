#pragma once

#include <span>
#include <string>
#include <vector>

#include "problem/case.hpp"

namespace attnfuzz {

struct SavedCase {
  std::string file;
  Case c;
};

enum class EmptyFolders { refuse, allow };

/// Loads each file, and all cases below each folder in the order of their paths. Hidden files and results are
/// skipped. Throws an Error if a case is invalid or a path is missing.
std::vector<SavedCase> load_cases(std::span<const std::string> paths,
                                  EmptyFolders empty = EmptyFolders::refuse);

}  // namespace attnfuzz
