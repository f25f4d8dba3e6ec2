// Finding recordings on disk, and reading all the files of one.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "recording/array.hpp"
#include "recording/roles.hpp"

namespace attnfuzz::recording {

/// What `attnfuzz export` leaves beside its recordings: their names and options.
inline constexpr const char* kManifestName = "attnfuzz-export.json";
inline constexpr const char* kManifestFormat = "attnfuzz-export";
inline constexpr int kManifestVersion = 1;

struct Source {
  std::filesystem::path path;  ///< A file, or a folder of .npy files.
  /// Files such as x.out.npy beside x.safetensors, or the .npy files that were named with this one.
  std::vector<std::filesystem::path> companions;
  bool from_exported_folder = false;  ///< Found in one, not named by itself.
  /// The manifest's options, for a file that lost its own when an output was added.
  std::vector<Entry> exported_metadata;
};

struct Sources {
  std::vector<Source> found;
  /// By folder: what its manifest lists, but is no longer there.
  std::map<std::string, std::vector<std::string>> missing;
};

/// Each path is a recording, or a folder of recordings. All that are .npy files make up one recording.
Sources find_recordings(const std::vector<std::string>& paths);

/// Throws an Error, or Pickled, that does not name `source.path`.
Archive read_recording(const Source& source);

/// Adds, under the name `path`, the file's only array or the one that has the role. An output brings the
/// file's log-sum-exp along.
void add_result_file(const std::string& path, Role role, Archive& archive);

}  // namespace attnfuzz::recording
