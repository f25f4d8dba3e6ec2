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

/// Loads each file, and the cases anywhere below each folder in order of their paths, except hidden
/// ones and results. Throws an Error if a case is bad or a path is missing.
std::vector<SavedCase> load_cases(std::span<const std::string> paths,
                                  EmptyFolders empty = EmptyFolders::refuse);

}  // namespace attnfuzz
