#include "driver/shards/journal.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "driver/output/finding_files.hpp"
#include "driver/subjects/python_subjects.hpp"
#include "properties/case_source.hpp"
#include "report/text.hpp"
#include "support/text_file.hpp"
#include "support/words.hpp"

namespace attnfuzz::driver {
namespace {

namespace fs = std::filesystem;

/// Returns the subject's library or Python file. The result is empty for a module outside the working folder.
std::string code_file_of(const Subject& subject) {
  std::error_code ignored;
  std::string name = subject.library;
  for (;; name.erase(name.rfind(':'))) {
    if (fs::is_regular_file(name, ignored)) return name;
    if (name.find(':') == std::string::npos) break;
  }
  std::replace(name.begin(), name.end(), '.', '/');
  for (const char* suffix : {".py", "/__init__.py"}) {
    if (fs::is_regular_file(name + suffix, ignored)) return name + suffix;
  }
  return "";
}

/// Returns every setting that affects which cases run or how they are judged. Jobs and timeouts do not.
std::vector<Setting> shared_settings(const Options& options, const FoundSubjects& found) {
  const auto presence = [](bool flag) { return flag ? "given" : "not given"; };
  const std::set<std::string> properties(options.properties.begin(), options.properties.end());
  std::vector<std::string> labels;
  labels.reserve(found.subjects.size());
  for (const Subject& subject : found.subjects)
    labels.push_back(subject.label + calling_flags(options_for(options, found, subject).calling));
  std::vector<Setting> settings{
      {"the subjects", fmt::format("{}", fmt::join(labels, ", "))},
      {"--property", properties.empty() ? "all" : fmt::format("{}", fmt::join(properties, ", "))},
      {"--strict", presence(options.strict)},
      {"--fail-fast", presence(options.fail_fast)},
      {"--no-shrink", presence(options.no_shrink)},
      {"--sanitizer", std::string(name_of(options.sanitizer))}};
  for (const Subject& subject : found.subjects) {
    settings.push_back(
        {"the device of " + subject.label,
         std::string(name_of(subject.device)) + (subject.is_untrusted ? " with --untrusted" : "")});
    settings.push_back({"the contract of " + subject.label, checksum_of(contract_text(subject.contract))});
  }
  return settings;
}

fs::path record_path(const Options& options) {
  return fs::path(options.out.value_or(kDefaultOut)) / record_name(options.shard, options.shards);
}

}  // namespace

Journal::Journal(Options options) : options_(std::move(options)), path_(record_path(options_)) {}

std::optional<std::uint64_t> Journal::seed_to_resume(const Options& options) {
  const fs::path path = record_path(options);
  return options.resume && is_there(path) ? std::optional(load_record(path).seed) : std::nullopt;
}

std::unique_ptr<Journal> Journal::open(const Options& options) {
  if (!options.shard_is_set && !options.resume) return nullptr;
  auto journal = std::make_unique<Journal>(options);
  const fs::path& path = journal->path_;
  prepare_folder(path.parent_path());
  if (options.resume || !is_there(path)) return journal;
  if (!is_record(path)) {
    throw Error(
        path.string() +
        " is not a record of attnfuzz, and will not be overwritten; move it, or choose another --out");
  }
  const fs::path kept = write_new_file(path.string() + ".old", read_file(path));
  fs::remove(path);
  fmt::print(stderr,
             "attnfuzz: starting afresh, since --resume was not given; the earlier record is now {}\n",
             report::printable(kept.string()));
  return journal;
}

void Journal::begin(const Options& options, const std::string& command, const FoundSubjects& found,
                    const std::vector<Setting>& own) {
  record_ = {ATTNFUZZ_VERSION,
             kGeneratorVersion,
             command,
             options.seed,
             std::string(name_of(options.oracle)),
             options.shard,
             options.shards,
             shared_settings(options, found)};
  record_.version = kRecordVersion;
  record_.settings.insert(record_.settings.end(), own.begin(), own.end());
  for (const Subject& subject : found.subjects) {
    const std::string file = code_file_of(subject);
    record_.subjects.push_back({subject.label, file, checksum_of_file(file),
                                replay_flags(options_for(options, found, subject), subject)});
  }
  if (options.resume && is_there(path_)) resume();
  store();
}

void Journal::resume() {
  ShardRecord earlier = load_record(path_);
  note_files_read();
  const auto is_new = [&](const auto& file) { return !earlier.files.contains(file.first); };
  const auto added = std::ranges::find_if(record_.files, is_new);
  const std::string added_path = added == record_.files.end() ? "" : added->first;
  // Some files are loaded only when a case runs, so check the earlier run's files too. One that is gone may
  // have been a compiler's temporary file, and counts as unchanged.
  for (const auto& [path, checksum] : earlier.files) {
    if (record_.files.contains(path)) continue;
    const std::string now = checksum_of_file(path);
    record_.files[path] = now.empty() ? checksum : now;
  }
  auto what = earlier.shard != record_.shard ? "the shard" : difference(earlier, record_, Builds::same);
  if (!what && !added_path.empty()) what = added_path + ", which a subject did not load before";
  if (what) {
    throw Error(
        fmt::format("cannot resume: {} and this run differ in {}; choose another --out to start afresh",
                    path_.string(), *what));
  }
  std::int64_t cases = 0;
  std::int64_t findings = 0;
  for (std::size_t i = 0; i < record_.subjects.size(); ++i) {
    SubjectRecord& subject = record_.subjects[i];
    subject.result = std::move(earlier.subjects[i].result);
    subject.position = earlier.subjects[i].position;
    if (!subject.result) continue;
    adopt_findings(options_, *subject.result, subject.replay_flags);
    cases += cases_done(*subject.result);
    findings += std::ssize(subject.result->findings);
  }
  record_.finished = earlier.finished;
  earlier_seconds_ = earlier.seconds;
  resume_notice_ = fmt::format(
      "{} {} and {}, from {}.\n", earlier.finished ? "Nothing is left to run after" : "Resuming after",
      counted(cases, "case"), counted(findings, "finding"), report::printable(path_.string()));
}

SubjectResult Journal::next_subject(const std::function<SubjectResult()>& work) {
  SubjectRecord& subject = record_.subjects.at(current_);
  SubjectResult result = subject.result && !subject.position ? *subject.result : work();
  // After an error, keep the last checkpoint, because the current case may be only partly counted.
  if (result.trouble.empty()) {
    subject.result = result;
    subject.position.reset();
    store();
  }
  ++current_;
  return result;
}

void Journal::restore(SubjectResult& result) const {
  const std::optional<SubjectResult>& so_far = record_.subjects.at(current_).result;
  if (!so_far) return;
  if (so_far->contract != result.contract) {
    throw Error(fmt::format(
        "cannot resume: the probed contract of {} differs from the one in {}; pin it with --contract",
        result.subject, path_.string()));
  }
  result = *so_far;
}

void Journal::checkpoint(const SubjectResult& result, const SuitePosition& position) {
  // A sanitizer may report only when its worker exits, so passing cases are not recorded before then.
  if (options_.sanitizer != Sanitizer::none && result.findings.empty()) return;
  SubjectRecord& subject = record_.subjects.at(current_);
  subject.result = result;
  subject.position = position;
  store();
}

void Journal::end(Result& result) {
  std::string& error = record_.trouble = result.trouble;
  for (const SubjectResult& subject : result.subjects) {
    if (error.empty() && !subject.trouble.empty()) error = subject.subject + ": " + subject.trouble;
  }
  record_.finished = record_.finished || error.empty();
  store();
  result.seconds += earlier_seconds_;
}

void Journal::note_files_read() {
  for (const std::string& path : files_read_.take()) {
    std::error_code ignored;
    if (!record_.files.contains(path) && fs::is_regular_file(path, ignored))
      record_.files[path] = checksum_of_file(path);
  }
}

void Journal::store() {
  note_files_read();
  record_.seconds = earlier_seconds_ + watch_.seconds();
  store_record(path_, record_);
}

}  // namespace attnfuzz::driver
