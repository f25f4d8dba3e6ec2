#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "cli/python_subjects.hpp"
#include "cli/session.hpp"
#include "harness/interrupt.hpp"
#include "problem/describe.hpp"
#include "problem/error.hpp"
#include "problem/gate_file.hpp"
#include "problem/text_file.hpp"
#include "properties/property.hpp"
#include "report/html.hpp"
#include "report/json.hpp"
#include "report/junit.hpp"
#include "report/markdown.hpp"
#include "report/text.hpp"

namespace attnfuzz::cli {
namespace {

namespace fs = std::filesystem;

struct ReportFile {
  const char* name;
  const char* mark;  ///< Near the start of every such report.
  std::string (*render)(const Result&);
};
constexpr std::array kReports{
    ReportFile{"junit.xml", R"(<testsuites name="attnfuzz">)", report::result_junit},
    ReportFile{"result.json", R"("format": "attnfuzz-result")", report::result_json},
    ReportFile{"summary.md", "## attnfuzz gate\n", report::result_markdown}};

/// CI needs fixed names, so an earlier gate's reports are replaced. Any other file of such a name is the
/// user's.
void check_report_names(const fs::path& folder) {
  constexpr std::size_t kStart = 128;
  for (const ReportFile& file : kReports) {
    if (!fs::exists(folder / file.name) ||
        read_start(folder / file.name, kStart).find(file.mark) != std::string::npos)
      continue;
    throw Error(fmt::format(
        "{} is not a report of attnfuzz, and will not be overwritten; move it, or choose another --out",
        (folder / file.name).string()));
  }
}

class Gate {
 public:
  explicit Gate(Options options) : options_(std::move(options)) {}

  Result run() {
    read_settings();
    const Watchdog watchdog(file_.watchdog_seconds);
    load_saved();
    find();
    std::string banner = fmt::format("{}, seed {}, generator version {}", report::printable(source_),
                                     file_.seed, kGeneratorVersion);
    if (options_.shards > 1) banner += fmt::format(", shard {}/{}", options_.shard, options_.shards);
    return run_subjects(options_, found_, "gate", banner, 0,
                        [&](const Subject& subject, const SuiteObserver& observer, SubjectResult& result) {
                          run_one(subject, observer, result);
                        });
  }

 private:
  void read_settings() {
    const fs::path path = options_.gate_file.value_or(kDefaultGateFile);
    // Without a subject, a missing file must not turn into a pass of the bundled kernels.
    if (options_.gate_file || options_.subjects.empty() || fs::exists(path)) {
      const std::string bytes = read_file(path);
      try {
        file_ = parse_gate_file(bytes);
      } catch (const Error& error) {
        throw Error(fmt::format("{}: {}", path.string(), error.what()));
      }
      source_ = path.string();
      folder_ = path.parent_path();
    }
    if (file_.generator_version.value_or(kGeneratorVersion) > kGeneratorVersion) {
      throw Error(fmt::format("{}: generator_version: is {}, but this release has up to {}; upgrade attnfuzz",
                              source_, *file_.generator_version, kGeneratorVersion));
    }
    if (file_.subjects.empty() && options_.subjects.empty()) throw Error(source_ + ": names no [[subject]]");
    options_.seed = file_.seed = options_.seed_given ? options_.seed : file_.seed;
    file_.watchdog_seconds = options_.seconds.value_or(file_.watchdog_seconds);
  }

  std::string located(const std::string& path) const { return (folder_ / path).string(); }

  /// A bundled name has no slash, dot or colon, and wins over a file of that name. A module is no path
  /// either.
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
    const auto listed = std::find_if(file_.subjects.begin(), file_.subjects.end(), same);
    if (listed != file_.subjects.end()) return *listed;
    if (!file_.subjects.empty()) throw Error(fmt::format("{} is not a [[subject]] of {}", word, source_));
    return {};
  }

  void find() {
    std::vector<std::pair<std::string, GateSubject>> wanted;
    for (const std::string& word : options_.subjects) {
      const GateSubject entry = entry_for(word);
      wanted.emplace_back(entry.name.empty() ? word : word_of(entry), entry);
    }
    for (const GateSubject& entry : options_.subjects.empty() ? file_.subjects : std::vector<GateSubject>{})
      wanted.emplace_back(word_of(entry), entry);

    std::vector<SubjectWord> words;
    words.reserve(wanted.size());
    for (const auto& [word, entry] : wanted)
      words.push_back({word, entry.contract.empty() ? "" : located(entry.contract)});
    found_ = find_subjects(options_, words);
    for (std::size_t i = 0; i < found_.subjects.size(); ++i) {
      const Subject& subject = found_.subjects[i];
      entries_[subject.label] = wanted[found_.word_of_subject[i]].second;
      if (subject.contract.unstated.empty()) continue;
      throw Error(
          fmt::format("the contract of {} leaves out {}, and a gate does not probe. Save the output of `{} "
                      "contract SUBJECT` and name that file as its contract",
                      subject.label, subject.contract.unstated.text(), options_.program));
    }
  }

  void run_one(const Subject& subject, const SuiteObserver& observer, SubjectResult& result) const {
    const GateSubject& entry = entries_.at(subject.label);
    SuiteSettings settings = suite_settings(options_, subject);
    settings.cases = options_.cases.value_or(entry.cases.value_or(file_.cases));
    settings.cases = std::min(settings.cases, options_.first_cases.value_or(settings.cases));
    settings.jobs = options_.jobs.value_or(file_.jobs);
    settings.strict = settings.strict || file_.strict;
    std::copy_if(
        file_.known.begin(), file_.known.end(), std::back_inserter(settings.known),
        [&](const KnownFailure& known) { return known.subject.empty() || known.subject == entry.name; });
    const WorkerSettings worker = worker_settings(options_);
    if (options_.shard == 1) {
      if (!corpus_.empty())
        run_saved(subject, worker, corpus_, Outsiders::corpus, settings, observer, result);
      if (!saved_.empty()) run_saved(subject, worker, saved_, Outsiders::name, settings, observer, result);
    }
    if (result.trouble.empty() && (result.findings.empty() || !settings.fail_fast))
      run_suite(subject, worker, settings, observer, result);
  }

  Options options_;
  GateFile file_;
  std::string source_ = "default settings";
  fs::path folder_;
  std::vector<SavedCase> corpus_;
  std::vector<SavedCase> saved_;
  FoundSubjects found_;
  std::map<std::string, GateSubject> entries_;
};

}  // namespace

int gate(const Options& options) {
  const fs::path out = options.out.value_or(kDefaultOut);
  prepare_folder(out);
  check_report_names(out);
  // Reports of an earlier pass must not outlive a gate that is killed, or cannot start.
  const auto write_reports = [&](const Result& result) {
    for (const ReportFile& file : kReports) replace_file(out / file.name, file.render(result));
  };
  Result result{.command = "gate", .trouble = "the gate did not finish"};
  write_reports(result);
  report::write_page(out, result);
  try {
    result = Gate(options).run();
  } catch (const Interrupted&) {
    result.trouble = interrupt_reason();
  } catch (const Error& error) {
    result.trouble = error.what();
  }
  result.must_finish = true;
  write_reports(result);
  Options with_out = options;
  with_out.out = out.string();
  return conclude(with_out, result);
}

}  // namespace attnfuzz::cli
