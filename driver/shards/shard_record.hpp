// The record that a shard keeps on disk, for --resume and `attnfuzz merge`. See docs/reference/campaigns.md.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "driver/suite/run_suite.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz::driver {

/// A setting that all shards of a run, and a resumed run, must share.
struct Setting {
  std::string name;
  std::string value;
};

struct SubjectRecord {
  std::string label;
  std::string file;   ///< The file with its code, or empty if that is unknown.
  std::string build;  ///< The checksum of that file.
  std::string replay_flags;

  std::optional<SubjectResult> result;    ///< Unset until some case has been counted.
  std::optional<SuitePosition> position;  ///< Set while there is more to run.
};

struct ShardRecord {
  std::string release;
  int generator_version = 0;
  std::string command;
  std::uint64_t seed = 0;
  std::string oracle;
  int shard = 1;
  int shards = 1;
  std::vector<Setting> settings;
  std::vector<SubjectRecord> subjects;
  double seconds = 0;
  std::string trouble;  ///< Why the shard last stopped early. It is empty if the process was killed.
  bool finished = false;
  /// The checksum of each module, library and data file that workers loaded with the subjects, by its path.
  /// A path below the working folder is relative.
  std::map<std::string, std::string> files;
  int version = 0;  ///< The version of the record's format.
};

/// Records of earlier versions must still open. tests/cli/records has one of each.
inline constexpr int kRecordVersion = 4;
inline constexpr const char* kRecordExtension = ".record";

std::string record_name(int shard, int shards);

/// Whether the file starts like a record of any version.
bool is_record(const std::filesystem::path& path);

/// Throws an Error that names the file if it is unreadable, damaged or of a later version. The findings'
/// scripts are assumed to be in the same folder.
ShardRecord load_record(const std::filesystem::path& path);

/// Replaces the file atomically.
void store_record(const std::filesystem::path& path, const ShardRecord& record);

enum class Builds { same, any };

/// Returns the first setting in which the records differ, such as "the seed (1 and 2)", if there is one.
std::optional<std::string> difference(const ShardRecord& a, const ShardRecord& b, Builds builds);

std::string checksum_of(std::string_view bytes);

/// Returns an empty string if the file cannot be read.
std::string checksum_of_file(const std::filesystem::path& path);

}  // namespace attnfuzz::driver
