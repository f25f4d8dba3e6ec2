#include <fmt/format.h>

#include "driver/output/finding_files.hpp"
#include "driver/output/report_files.hpp"
#include "driver/session.hpp"
#include "driver/shards/join_results.hpp"
#include "driver/shards/shard_record.hpp"
#include "report/text.hpp"
#include "support/words.hpp"

namespace attnfuzz::driver {
namespace {

namespace fs = std::filesystem;

struct Shard {
  std::string path;
  ShardRecord record;
};
using Shards = std::map<int, Shard>;

/// A file with a record's name counts even if it is damaged, so that loading it reports the damage.
bool may_be_record(const fs::path& path) {
  const std::string name = path.filename();
  return name.ends_with(kRecordExtension) && (name.starts_with("shard-") || is_record(path));
}

void add_shard(Shards& shards, const fs::path& path, Builds builds) {
  Shard shard{path, load_record(path)};
  if (!shards.empty()) {
    const Shard& first = shards.begin()->second;
    if (const auto what = difference(first.record, shard.record, builds)) {
      const bool only_builds = !difference(first.record, shard.record, Builds::any);
      throw Error(fmt::format(
          "{} and {} are not shards of one run: they differ in {}{}", first.path, shard.path, *what,
          only_builds ? "; if both were built from the same source, add --mixed-builds" : ""));
    }
  }
  const int index = shard.record.shard;
  if (const auto twin = shards.find(index); twin != shards.end()) {
    if (fs::equivalent(twin->second.path, path)) return;
    throw Error(fmt::format("shard {}/{} is given twice: as {} and as {}", index, shard.record.shards,
                            twin->second.path, shard.path));
  }
  shards.emplace(index, std::move(shard));
}

/// Returns a sentence such as "shards 2/8, 5/8 are missing", or an empty string if none is.
std::string missing_text(const Shards& shards) {
  const int all = shards.begin()->second.record.shards;
  std::vector<std::string> runs;
  for (int first = 1; first <= all; ++first) {
    if (shards.contains(first)) continue;
    const auto next = shards.upper_bound(first);
    const int last = next == shards.end() ? all : next->first - 1;
    runs.push_back(fmt::format("{}/{}", first, all));
    // A short gap is listed shard by shard, so that each can be passed to --shard. A long gap is a range.
    if (last - first < 8) continue;
    runs.back() += fmt::format(" to {}/{}", last, all);
    first = last;
  }
  if (runs.empty()) return "";
  return all - std::ssize(shards) == 1 ? fmt::format("shard {} is missing", runs.front())
                                       : fmt::format("shards {} are missing", fmt::join(runs, ", "));
}

/// Returns the reasons why the shards do not make up a complete run.
std::vector<std::string> gaps_in(const Shards& shards) {
  std::vector<std::string> gaps;
  if (std::string missing = missing_text(shards); !missing.empty()) gaps.push_back(std::move(missing));
  for (const auto& [index, shard] : shards) {
    const std::string& why = shard.record.trouble;
    if (shard.record.finished) continue;
    gaps.push_back(fmt::format("shard {}/{} in {} did not finish ({}); run it again with --resume", index,
                               shard.record.shards, shard.path,
                               why.empty() ? "it was killed, or is still running" : report::first_line(why)));
  }
  return gaps;
}

/// Returns nothing if no shard reached this subject.
std::optional<SubjectResult> joined_subject(const Options& options, const Shards& shards, std::size_t which) {
  const SubjectRecord& first = shards.begin()->second.record.subjects[which];
  std::vector<SubjectResult> parts;
  std::string source;
  bool mixed = false;
  bool whole = std::ssize(shards) == shards.begin()->second.record.shards;
  for (const auto& [index, shard] : shards) {
    const SubjectRecord& subject = shard.record.subjects[which];
    mixed = mixed || difference(shards.begin()->second.record, shard.record, Builds::same);
    whole = whole && (shard.record.finished || (subject.result && !subject.position));
    if (!subject.result) continue;
    if (parts.empty()) source = shard.path;
    parts.push_back(*subject.result);
    if (subject.position) parts.back().seconds += subject.position->seconds;
    if (parts.back().contract != parts.front().contract) {
      throw Error(
          fmt::format("{} and {} are not shards of one run: probing gave {} different contracts, and so "
                      "different cases; give every shard the same --contract",
                      source, shard.path, subject.label));
    }
  }
  if (parts.empty()) return std::nullopt;
  SubjectResult result = join_results(parts);
  if (!whole) result.trouble = "not all of its cases have run";
  if (mixed) {
    result.remarks.emplace_back("the shards ran different builds of this subject");
  } else if (const std::string here = checksum_of_file(first.file); !here.empty() && here != first.build) {
    result.remarks.push_back(first.file + " is no longer the file that the shards ran");
  }
  adopt_findings(options, result, first.replay_flags);
  return result;
}

Result joined_result(const Options& options) {
  Shards shards;
  std::vector<std::string> empty;
  for (const std::string& path : options.paths) {
    // A shard that never started has no folder. That is reported below, with the number of the shard.
    std::vector<fs::path> files;
    if (is_there(path) && fs::is_directory(path)) files = files_below(path, may_be_record);
    if (is_there(path) && is_record(path)) files = {path};
    if (files.empty()) empty.push_back(path);
    for (const fs::path& file : files)
      add_shard(shards, file, options.mixed_builds ? Builds::any : Builds::same);
  }
  const std::string no_record = fmt::format(
      "there is no shard's record in {}: check and gate write one to their --out folder if given "
      "--shard or --resume",
      fmt::join(empty, ", "));
  if (shards.empty()) throw Error(no_record);

  const ShardRecord& first = shards.begin()->second.record;
  Result result{first.command, first.seed, first.generator_version, first.oracle};
  result.merged_shards = static_cast<int>(shards.size());
  std::vector<std::string> gaps = gaps_in(shards);
  if (!empty.empty()) gaps.push_back(no_record);
  result.trouble = fmt::format("{}", fmt::join(gaps, "; "));
  for (const auto& [index, shard] : shards) result.seconds += shard.record.seconds;
  for (std::size_t which = 0; which < first.subjects.size(); ++which) {
    if (auto subject = joined_subject(options, shards, which)) result.subjects.push_back(*std::move(subject));
  }
  say(options, fmt::format("attnfuzz {} merge: {} of {} of a {}, seed {}, {} oracle\n", ATTNFUZZ_VERSION,
                           with_commas(result.merged_shards), counted(first.shards, "shard"), first.command,
                           first.seed, first.oracle));
  for (const SubjectResult& subject : result.subjects)
    say(options, "\n" + report::subject_text(subject, in_colour(), options.verbose));
  return result;
}

}  // namespace

int join_shards(const Options& options) {
  return with_report_files(options, "merge", [&] { return joined_result(options); });
}

}  // namespace attnfuzz::driver
