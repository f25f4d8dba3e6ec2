// Helpers for the files that users name.
#pragma once

#include <algorithm>
#include <filesystem>
#include <vector>

#include "support/error.hpp"

namespace attnfuzz {

/// Whether the path exists. A path that cannot be examined counts as missing.
inline bool is_there(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

/// The sorted paths of the files below `folder` that satisfy `is_wanted`. Hidden files and folders are
/// skipped, such as the ._ files that macOS leaves in archives.
std::vector<std::filesystem::path> files_below(const std::filesystem::path& folder, auto is_wanted) {
  namespace fs = std::filesystem;
  std::vector<fs::path> files;
  for (auto entry = fs::recursive_directory_iterator(folder, fs::directory_options::follow_directory_symlink);
       entry != fs::recursive_directory_iterator(); ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory() && is_wanted(entry->path())) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

/// Returns `read()`. If that throws an Error, the name of the file is put in front of its message.
auto naming_file(const std::string& name, auto read) {
  try {
    return read();
  } catch (const Error& error) {
    refuse(name, error.what());
  }
}

}  // namespace attnfuzz
