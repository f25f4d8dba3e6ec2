// Finds every recording that the command line names, searching folders and their subfolders.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "recording/files.hpp"
#include "recording/flags.hpp"

namespace attnfuzz::recording {

/// The manifest that `attnfuzz export` writes beside its recordings lists their names and options.
inline constexpr const char* kManifestName = "attnfuzz-export.json";
inline constexpr const char* kManifestFormat = "attnfuzz-export";
inline constexpr int kManifestVersion = 1;

struct Sources {
  /// Everything that may be a recording, even if it cannot be read.
  std::vector<Source> found;
  /// For each folder, the cases that its manifest lists but that are missing.
  std::map<std::string, std::vector<std::string>> missing;
  /// The files in the folders that hold no tensors, such as logs.
  std::vector<std::string> passed_over;
};

/// Each path is a recording or a folder of recordings. The paths that are single-array files together make up
/// one recording. A file that `flags` names as an output is not a recording.
Sources find_recordings(const std::vector<std::string>& paths, const Flags& flags = {});

}  // namespace attnfuzz::recording
