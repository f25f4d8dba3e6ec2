// Finding every recording that the command line names, in folders and their subfolders.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "recording/files.hpp"
#include "recording/flags.hpp"

namespace attnfuzz::recording {

/// What `attnfuzz export` leaves beside its recordings: their names and options.
inline constexpr const char* kManifestName = "attnfuzz-export.json";
inline constexpr const char* kManifestFormat = "attnfuzz-export";
inline constexpr int kManifestVersion = 1;

struct Sources {
  /// Everything that may be a recording, even if it cannot be read.
  std::vector<Source> found;
  /// By folder: what its manifest lists, but is no longer there.
  std::map<std::string, std::vector<std::string>> missing;
  /// The other files of the folders, such as logs.
  std::vector<std::string> passed_over;
};

/// Each path is a recording, or a folder of recordings. All that are files of one array make up one
/// recording. A file that `flags` names as an output is no recording.
Sources find_recordings(const std::vector<std::string>& paths, const Flags& flags = {});

}  // namespace attnfuzz::recording
