// What a shard keeps on disk as it runs, for --resume and merge. See docs/reference/campaigns.md.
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

/// Something that the parts of one run must agree on.
struct Setting {
  std::string name;
  std::string value;
};

struct SubjectRecord {
  std::string label;
  std::string file;   ///< That holds its code, or empty if that is not known.
  std::string build;  ///< The checksum of that file.
  std::string replay_flags;

  std::optional<SubjectResult> result;    ///< Unset until some case has been counted.
  std::optional<SuitePosition> position;  ///< Set while there is more to run.
};

/// By path. A path below the working folder is relative.
using FileChecksums = std::map<std::string, std::string>;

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
  std::string trouble;  ///< Why it last stopped early, if it had the time to say.
  bool finished = false;
  FileChecksums files;  ///< The modules, libraries and data files that workers loaded with the subjects.
  int version = 0;      ///< Of the record's format.
};

inline constexpr const char* kRecordExtension = ".record";

std::string record_name(int shard, int shards);

/// Whether the file starts as a record of any release does.
bool is_record(const std::filesystem::path& path);

/// Throws an Error that names the file, also if it is damaged or of a later version. Its findings' scripts
/// are taken to lie beside it.
ShardRecord load_record(const std::filesystem::path& path);

/// Replaces the file in one step.
void store_record(const std::filesystem::path& path, const ShardRecord& record);

enum class Builds { same, any };

/// How the two are not parts of one run, such as "--seed (1 and 2)". Nothing if they are.
std::optional<std::string> difference(const ShardRecord& a, const ShardRecord& b, Builds builds);

std::string checksum_of(std::string_view bytes);

/// Empty if the file cannot be read.
std::string checksum_of_file(const std::filesystem::path& path);

}  // namespace attnfuzz::driver
