// Reads all the files of one recording.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "recording/io/array.hpp"
#include "recording/roles.hpp"

namespace attnfuzz::recording {

struct Source {
  std::filesystem::path path;  ///< A file, or a folder with one file for each array.
  /// The further files to read: the files in the folder, outputs such as x.out.npy beside x.safetensors, or
  /// the other single-array files on the command line.
  std::vector<std::filesystem::path> companions;
  bool from_exported_folder = false;  ///< It was found by searching a folder that `export` wrote.
  /// The options from the export's manifest, in case the file lost its own when an output was added to it.
  std::vector<Entry> exported_metadata;
  bool is_loose = false;  ///< The command line named each of its files.
};

/// Returns the file's extension in lower case, with its dot.
std::string extension_of(const std::filesystem::path& path);

/// Returns "out" for x.out.npy. The result is empty unless that word names an output, a log-sum-exp,
/// gradients or a final state.
std::string companion_word(const std::filesystem::path& path);

/// Throws an Error that does not name `source.path`.
Archive read_recording(const Source& source);

/// Adds the file's only array, or its array for `role`, under the name `path`. If the file also has a
/// log-sum-exp, that is added too.
void add_result_file(const std::string& path, Role role, Archive& archive);

}  // namespace attnfuzz::recording
