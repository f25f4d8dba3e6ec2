#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "driver/output/report_files.hpp"
#include "driver/session.hpp"
#include "driver/subjects/python_subjects.hpp"
#include "harness/worker/interrupt.hpp"
#include "problem/gate/gate_file.hpp"
#include "report/text.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::driver {
namespace {

namespace fs = std::filesystem;

class Gate {
 public:
  explicit Gate(Options options) : options_(std::move(options)) {}

  Result run() {
    journal_ = Journal::open(options_);
    read_settings();
    const Watchdog watchdog(file_.watchdog_seconds);
    load_saved();
    find();
    std::string banner = fmt::format("{}, seed {}", report::printable(source_), file_.seed);
    if (options_.shards > 1) banner += fmt::format(", shard {}/{}", options_.shard, options_.shards);
    gpus_ = gpus_for(options_, found_, options_.jobs.value_or(file_.jobs));
    banner += gpus_text(gpus_);
    if (journal_) journal_->begin(options_, "gate", found_, own_settings());
    return run_subjects(options_, found_, "gate", banner, 0, std::bind_front(&Gate::run_one, this),
                        journal_.get());
  }

 private:
  std::vector<Setting> own_settings() const {
    const auto count = [](std::optional<std::int64_t> cases) {
      return cases ? std::to_string(*cases) : "not given";
    };
    std::string cases;
    for (const std::vector<SavedCase>* list : {&corpus_, &saved_}) {
      for (const SavedCase& saved : *list) cases += case_text(saved.c);
    }
    return {{"the gate file", checksum_of(text_)},
            {"the saved cases", checksum_of(cases)},
            {"--cases", count(options_.cases)},
            {"--first", count(options_.first_cases)}};
  }

  void read_settings() {
    const fs::path path = options_.gate_file.value_or(kDefaultGateFile);
    // With no subject named, the file is required, or the gate would test the bundled kernels and pass.
    if (options_.gate_file || options_.subjects.empty() || fs::exists(path)) {
      const std::string bytes = read_file(path);
      file_ = naming_file(path, [&] { return parse_gate_file(bytes); });
      text_ = decode_text(bytes);
      std::erase(text_, '\r');
      source_ = path.string();
      folder_ = path.parent_path();
    }
    if (file_.subjects.empty() && options_.subjects.empty()) throw Error(source_ + ": names no [[subject]]");
    options_.seed = file_.seed = options_.seed_is_set ? options_.seed : file_.seed;
    file_.watchdog_seconds = options_.seconds.value_or(file_.watchdog_seconds);
  }

  std::string located(const std::string& path) const { return (folder_ / path).string(); }

  /// Resolves a subject's path against the gate file's folder. Bundled names (with no slash, dot or colon)
  /// and Python modules are not paths, and a bundled name wins over a file of that name.
  std::string word_of(const GateSubject& subject) const {
    const std::string& name = subject.name;
    const bool module =
        python_target(name) && name.find(".py:") == std::string::npos && name.find(':') != std::string::npos;
    return name.find_first_of("/.:") == std::string::npos ||
                   (module && !fs::is_regular_file(located(name.substr(0, name.rfind(':')))))
               ? name
               : located(name);
  }

  void load_saved() {
    std::vector<std::string> paths;
    if (file_.corpus) corpus_ = load_cases(std::array{installed_path("share/attnfuzz/corpus/cases")});
    paths.reserve(file_.saved.size());
    for (const std::string& path : file_.saved) paths.push_back(located(path));
    saved_ = load_cases(paths, EmptyFolders::allow);
  }

  GateSubject entry_for(const std::string& word) const {
    const auto same = [&](const GateSubject& subject) {
      return subject.name == word ||
             fs::absolute(word_of(subject)).lexically_normal() == fs::absolute(word).lexically_normal();
    };
    const auto listed = std::ranges::find_if(file_.subjects, same);
    if (listed != file_.subjects.end()) return *listed;
    if (!file_.subjects.empty()) throw Error(fmt::format("{} is not a [[subject]] of {}", word, source_));
    return {};
  }

  void find() {
    std::vector<GateSubject> wanted = options_.subjects.empty() ? file_.subjects : std::vector<GateSubject>{};
    for (const std::string& word : options_.subjects) wanted.push_back(entry_for(word));
    std::vector<SubjectWord> words;
    words.reserve(wanted.size());
    for (const GateSubject& entry : wanted) {
      words.push_back({file_.subjects.empty() ? options_.subjects.at(words.size()) : word_of(entry),
                       entry.contract.empty() ? "" : located(entry.contract), entry.calling});
    }
    found_ = find_subjects(options_, words);
    for (std::size_t i = 0; i < found_.subjects.size(); ++i) {
      const Subject& subject = found_.subjects[i];
      entries_[subject.label] = wanted[found_.word_of_subject[i]];
      if (subject.contract->unstated.empty()) continue;
      throw Error(
          fmt::format("the contract of {} leaves out {}, and a gate does not probe. Save the output of `{} "
                      "contract SUBJECT` and name that file as its contract",
                      subject.label, subject.contract->unstated.text(), options_.program));
    }
  }

  void run_one(const Subject& subject, const SuiteObserver& observer, SubjectResult& result) const {
    const GateSubject& entry = entries_.at(subject.label);
    SuiteSettings settings = suite_settings(options_, subject, gpus_);
    if (journal_) settings.from = journal_->position();
    settings.cases = options_.cases.value_or(entry.cases.value_or(file_.cases));
    settings.cases = std::min(settings.cases, options_.first_cases.value_or(settings.cases));
    settings.jobs = options_.jobs.value_or(file_.jobs);
    settings.strict = settings.strict || file_.strict;
    std::ranges::copy_if(file_.known, std::back_inserter(settings.known), [&](const KnownFailure& known) {
      return known.subject.empty() || known.subject == entry.name;
    });
    const WorkerSettings worker = worker_settings(options_);
    if (options_.shard == 1 && !settings.from) {
      if (!corpus_.empty())
        run_saved(subject, worker, corpus_, OutOfContract::corpus, settings, observer, result);
      if (!saved_.empty())
        run_saved(subject, worker, saved_, OutOfContract::name, settings, observer, result);
    }
    if (result.trouble.empty() && (result.findings.empty() || !settings.fail_fast))
      run_suite(subject, worker, settings, observer, result);
  }

  Options options_;
  GateFile file_;
  std::string text_;  ///< The gate file without carriage returns, for its checksum.
  std::string source_ = "default settings";
  fs::path folder_;
  std::vector<SavedCase> corpus_;
  std::vector<SavedCase> saved_;
  FoundSubjects found_;
  Gpus gpus_;
  std::unique_ptr<Journal> journal_;
  std::map<std::string, GateSubject> entries_;
};

}  // namespace

int gate(const Options& options) {
  return with_report_files(options, "gate", [&] { return Gate(options).run(); });
}

}  // namespace attnfuzz::driver
