// A record has a header line (which the Python package also reads), the streamed members, and a checksum.
#include "driver/shards/shard_record.hpp"

#include <fmt/core.h>
#include <zlib.h>

#include <fstream>

#include "problem/result/stream.hpp"
#include "support/text_file.hpp"

namespace attnfuzz {

// Increment kRecordVersion after any change to the members that are listed here.
ATTNFUZZ_STREAMED(Boundary, dimension, fails, passes, text)
ATTNFUZZ_STREAMED(PropertyCount, name, cases, failed, compared_bitwise)
ATTNFUZZ_STREAMED(KnownCount, reason, matched, failed)
ATTNFUZZ_STREAMED(LeftOut, dtypes, head_sizes, page_sizes, features)
ATTNFUZZ_STREAMED(Tested, dtypes, head_sizes, longest_q, longest_kv, largest_batch)
ATTNFUZZ_STREAMED(Combinations, pair_bits, triple_bits)
ATTNFUZZ_STREAMED(Coverage, seen, possible)
ATTNFUZZ_STREAMED(SuitePosition, next_case, triage_cost, seconds, failed, earlier)

void stream_members(MemberStream& stream, Exclusions& excluded) {
  auto& [refused, unclaimed, limits, assumed, never_checked] = excluded;
  stream(refused, unclaimed, limits);
  if (stream.version() >= 4) stream(assumed, never_checked);
}

void stream_members(MemberStream& stream, Scope& scope) {
  auto& [tested, untested, excluded, coverage, like] = scope;
  stream(tested, untested, excluded);
  if (stream.version() >= 3) stream(coverage, like);
}

void stream_members(MemberStream& stream, Finding& finding) {
  auto& [property, failure, smallest, needs, failing_cases, case_index, requests_before, shrink_runs,
         shrink_seconds, shrink_finished, reruns, reproduced, input, bytes_before, contract_hint,
         outside_line, file, replay, script, recorded_call, explanation, passes_without, fails_without,
         boundaries, refuting, refuting_file] = finding;
  stream(property, failure, smallest, needs, failing_cases, case_index, requests_before, shrink_runs,
         shrink_seconds, shrink_finished, reruns, reproduced, input, bytes_before, contract_hint,
         outside_line, file, replay, script, recorded_call, explanation, passes_without, fails_without);
  if (stream.version() >= 3) stream(boundaries, refuting, refuting_file);
}

/// `fuzzing` is not stored, because only `check` and `gate` write records.
void stream_members(MemberStream& stream, SubjectResult& result) {
  auto& [subject, device, contract, probed, passed, failed, too_large, sampled, outside, unlike_vllm,
         properties, features, tally, findings, fuzzing, scope, unjudged, why_unjudged, meant_for_others,
         thinned, warm_ups, cut_off, just_outside, outside_findings, excused, excusable, known, remarks,
         trouble, seconds] = result;
  auto& [right, refused, failed_outside] = just_outside;
  stream(subject, device, contract, probed, passed, failed, too_large, sampled, outside, unlike_vllm,
         properties, features, tally, findings, right, refused, failed_outside, outside_findings, excused,
         known, remarks, trouble, seconds);
  if (stream.version() >= 2)
    stream(scope, unjudged, why_unjudged, meant_for_others, thinned, warm_ups, cut_off, excusable);
}

namespace driver {

ATTNFUZZ_STREAMED(Setting, name, value)
ATTNFUZZ_STREAMED(SubjectRecord, label, file, build, replay_flags, result, position)

void stream_members(MemberStream& stream, ShardRecord& record) {
  auto& [release, generator_version, command, seed, oracle, shard, shards, settings, subjects, seconds,
         trouble, finished, files, version] = record;
  stream(release, generator_version, command, seed, oracle, shard, shards, settings, subjects, seconds,
         trouble, finished);
  if (stream.version() >= 2) stream(files);
  version = stream.version();
}

namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRecordMark = "attnfuzz-shard ";

std::string version_text(int version = kRecordVersion) { return fmt::format("version {}", version); }

uLong crc_with(uLong crc, std::string_view bytes) {
  return crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

std::string crc_text(uLong crc) { return fmt::format("checksum {:08x}", crc); }

std::string last_line_for(std::string_view body) { return "\n" + checksum_of(body) + "\n"; }

void point_scripts_into(const fs::path& folder, SubjectResult& result) {
  for (std::vector<Finding>* findings : {&result.findings, &result.outside_findings}) {
    for (Finding& finding : *findings) {
      if (!finding.script.empty()) finding.script = folder / fs::path(finding.script).filename();
    }
  }
}

std::string both(const std::string& what, const auto& a, const auto& b) {
  return fmt::format("{} ({} and {})", what, a, b);
}

}  // namespace

std::string record_name(int shard, int shards) {
  return fmt::format("shard-{}-of-{}{}", shard, shards, kRecordExtension);
}

bool is_record(const fs::path& path) {
  return fs::is_regular_file(path) && read_start(path, kRecordMark.size()) == kRecordMark;
}

ShardRecord load_record(const fs::path& path) {
  const std::string bytes = read_file(path);
  const std::string_view body =
      std::string_view(bytes).substr(0, bytes.size() - std::min(bytes.size(), last_line_for("").size()));
  const auto damaged = [&](const std::string& how) {
    return Error(fmt::format("{} is damaged: {}; copy it again, or remove it and run its shard again",
                             path.string(), how));
  };
  if (!body.starts_with(kRecordMark) || !bytes.ends_with(last_line_for(body)))
    throw damaged("it was cut short, or its contents were changed");
  const std::string_view line = body.substr(0, body.find('\n'));
  const std::string_view stated = line.substr(line.find(": ") + 2);
  int version = kRecordVersion;
  while (version > 0 && stated != version_text(version)) --version;
  if (version == 0) {
    throw Error(fmt::format("{} is a record of {}, and this attnfuzz reads up to {}; use a later release",
                            path.string(), stated, version_text()));
  }
  ShardRecord record;
  try {
    record = decode<ShardRecord>(body.substr(line.size() + 1), version);
  } catch (const std::exception& error) {
    throw damaged(error.what());
  }
  if (record.shard < 1 || record.shard > record.shards) throw damaged("there is no such shard");
  for (SubjectRecord& subject : record.subjects) {
    if (!subject.result) continue;
    point_scripts_into(path.parent_path(), *subject.result);
    // Version 1 did not count the skipped cases of the corpus apart from a gate's own skipped cases.
    if (version == 1 && record.command == "gate") subject.result->meant_for_others = subject.result->outside;
  }
  return record;
}

void store_record(const fs::path& path, const ShardRecord& record) {
  const std::string body =
      fmt::format("{}{}: {}\n{}", kRecordMark, record.finished ? "finished" : "unfinished", version_text(),
                  encode(record, kRecordVersion));
  replace_file(path, body + last_line_for(body));
}

std::optional<std::string> difference(const ShardRecord& a, const ShardRecord& b, Builds builds) {
  if (a.release != b.release) return both("the release of attnfuzz", a.release, b.release);
  if (a.version != b.version) return both("the version of the record", a.version, b.version);
  if (a.generator_version != b.generator_version)
    return both("the generator's version", a.generator_version, b.generator_version);
  if (a.command != b.command) return both("the command", a.command, b.command);
  if (a.shards != b.shards) return both("the number of shards", a.shards, b.shards);
  if (a.seed != b.seed) return both("the seed", a.seed, b.seed);
  if (a.oracle != b.oracle) return both("--oracle", a.oracle, b.oracle);
  for (std::size_t i = 0; i < std::min(a.settings.size(), b.settings.size()); ++i) {
    if (a.settings[i].value != b.settings[i].value)
      return both(a.settings[i].name, a.settings[i].value, b.settings[i].value);
  }
  if (a.subjects.size() != b.subjects.size()) return "the number of subjects";
  for (std::size_t i = 0; i < a.subjects.size() && builds == Builds::same; ++i) {
    if (a.subjects[i].build != b.subjects[i].build)
      return both("the build of " + a.subjects[i].label, a.subjects[i].build, b.subjects[i].build);
  }
  for (const auto& [path, checksum] : a.files) {
    if (const auto other = b.files.find(path);
        builds == Builds::same && other != b.files.end() && other->second != checksum)
      return both(path + ", which a subject loads", checksum, other->second);
  }
  return std::nullopt;
}

std::string checksum_of(std::string_view bytes) { return crc_text(crc_with(0, bytes)); }

std::string checksum_of_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string block(std::size_t{1} << 16U, 0);
  uLong crc = 0;
  while (file.read(block.data(), std::ssize(block)).gcount() > 0)
    crc = crc_with(crc, std::string_view(block).substr(0, file.gcount()));
  return file.eof() ? crc_text(crc) : "";
}

}  // namespace driver
}  // namespace attnfuzz
