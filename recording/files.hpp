// Reading all the files of one recording.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "recording/io/array.hpp"
#include "recording/roles.hpp"

namespace attnfuzz::recording {

struct Source {
  std::filesystem::path path;  ///< A file, or a folder whose files hold an array each.
  /// The folder's own files; files such as x.out.npy beside x.safetensors; or the other files of one array
  /// that were named with this one.
  std::vector<std::filesystem::path> companions;
  bool from_exported_folder = false;  ///< Found in one, not named by itself.
  /// The manifest's options, for a file that lost its own when an output was added.
  std::vector<Entry> exported_metadata;
  bool is_loose = false;  ///< The command line named each of its files.
};

/// The file's extension in lower case, with its dot.
std::string extension_of(const std::filesystem::path& path);

/// "out" for x.out.npy, and nothing for a name with any other word than an output's in that place.
std::string companion_word(const std::filesystem::path& path);

/// Throws an Error that does not name `source.path`.
Archive read_recording(const Source& source);

/// Adds, under the name `path`, the file's only array or the one that has the role. An output brings the
/// file's log-sum-exp along.
void add_result_file(const std::string& path, Role role, Archive& archive);

}  // namespace attnfuzz::recording
