#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "driver/judge/judge_recording.hpp"
#include "driver/session.hpp"
#include "recording/folders.hpp"
#include "report/text.hpp"
#include "support/stopwatch.hpp"
#include "support/text_file.hpp"
#include "support/words.hpp"

namespace attnfuzz::driver {
namespace {

using recording::Judged;
using recording::Source;
using Names = std::vector<std::string>;

/// The oracle cannot be stopped midway, and nothing needs tidying.
void leave_on_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGBUS}) {
    std::signal(number, [](int caught) {
      constexpr std::string_view kInterrupted = "attnfuzz: interrupted\n";
      constexpr std::string_view kLost =
          "attnfuzz: a file shrank, or could not be read, while it was being judged\n";
      const std::string_view words = caught == SIGBUS ? kLost : kInterrupted;
      [[maybe_unused]] const auto written = write(STDERR_FILENO, words.data(), words.size());
      _exit(static_cast<int>(Status::no_verdict));
    });
  }
}

std::string some_of(const Names& names) {
  constexpr std::size_t kShown = 8;
  const std::string shown =
      fmt::format("{}", fmt::join(std::span(names).first(std::min(names.size(), kShown)), ", "));
  return names.size() > kShown ? fmt::format("{} and {} more", shown, names.size() - kShown) : shown;
}

/// The recordings of an exported folder are cases of one kernel, so failures with one cause are one finding.
class ExportedRun {
 public:
  explicit ExportedRun(std::string folder) : folder_(std::move(folder)) {}

  void judge(const Options& options, const Source& source) {
    ++recordings_;
    const recording::Flags& flags = options.recording;
    for (const std::string& output : flags.outputs) kernel_of(output);
    if (judge_present(options, source)) return;
    if (flags.outputs.empty()) kernel_of("").waiting.push_back(source.path.filename());
    // One kernel's missing output must not deny another its verdict.
    for (std::size_t i = 0; i < flags.outputs.size(); ++i) {
      Options one = options;
      one.recording.outputs = {flags.outputs[i]};
      if (flags.lses.size() == flags.outputs.size()) one.recording.lses = {flags.lses[i]};
      if (!judge_present(one, source)) kernel_of(flags.outputs[i]).waiting.push_back(source.path.filename());
    }
  }

  std::vector<SubjectResult> finish(const Names& missing) {
    if (kernels_.empty()) kernels_.emplace_back();
    std::vector<SubjectResult> results;
    for (Kernel& kernel : kernels_) {
      SubjectResult& result = results.emplace_back(std::move(kernel.result));
      result.subject = kernels_.size() > 1 ? folder_ + ":" + kernel.output : folder_;
      Names troubles = troubles_;
      if (!kernel.waiting.empty()) {
        troubles.insert(
            troubles.begin(),
            fmt::format(
                "no output yet in {} of {}: {}\nAdd them, or delete the cases that the kernel does not take",
                kernel.waiting.size(), counted(recordings_, "recording"), some_of(kernel.waiting)));
      }
      // Some generated values are so extreme that no bound is of use. Such cases are not the user's to mend,
      // so they deny the folder its verdict only if they are most of it, as in `check`.
      if (!kernel.unjudged.empty()) {
        result.remarks.push_back("too little of the output could be judged in " + some_of(kernel.unjudged));
      }
      result.trouble = fmt::format("{}", fmt::join(troubles, "\n"));
      if (!missing.empty()) result.remarks.push_back("exported, but no longer there: " + some_of(missing));
      for (Group& group : kernel.groups) {
        if (group.names.size() > 1)
          result.remarks.push_back(fmt::format(
              "{} fail {}, and the smallest is shown: {}", counted(std::ssize(group.names), "recording"),
              group.finding.explanation && group.finding.explanation->causes.empty()
                  ? "with no known cause, perhaps not the same"
                  : "alike",
              some_of(group.names)));
        group.finding.failing_cases = std::ssize(group.names);
        result.findings.push_back(std::move(group.finding));
      }
    }
    return results;
  }

 private:
  struct Group {
    std::string likeness;
    Finding finding;
    double work = 0;
    Names names;
  };
  struct Kernel {
    std::string output;
    SubjectResult result;
    std::vector<Group> groups;
    Names waiting;
    Names unjudged;
  };

  Kernel& kernel_of(const std::string& output) {
    const auto found = std::ranges::find(kernels_, output, &Kernel::output);
    return found != kernels_.end() ? *found : kernels_.emplace_back(Kernel{output});
  }

  /// False if an output is missing.
  bool judge_present(const Options& options, const Source& source) {
    const std::string name = source.path.filename();
    try {
      for (Judged& judged : judge_recording(options, source)) add(std::move(judged), name);
    } catch (const recording::NoOutput&) {
      return false;
    } catch (const Error& error) {
      troubles_.push_back(name + ": " + error.what());
    }
    return true;
  }

  static std::string likeness_of(const Finding& finding) {
    if (!finding.explanation) return finding.failure.detail;
    const Explanation& why = *finding.explanation;
    std::string key(name_of(finding.failure.fault));
    if (why.causes.empty())
      return finding.failure.detail.find("nan,") == std::string::npos ? key : key + " nan";
    for (const Departure& departure : why.causes.front().departures) key += " " + departure.name;
    return key;
  }

  void add(Judged judged, const std::string& name) {
    Kernel* kernel = &kernel_of(judged.output);
    SubjectResult& total = kernel->result;
    SubjectResult& one = judged.result;
    total.passed += one.passed;
    total.failed += one.failed;
    total.sampled += one.sampled;
    total.tally += one.tally;
    total.seconds += one.seconds;
    total.scope.tested.add(one.scope.tested);
    total.unjudged += one.unjudged;
    for (const auto& [feature, count] : one.features) total.features[feature] += count;
    for (const std::string& remark : one.remarks) {
      if (std::ranges::count(total.remarks, remark) == 0) total.remarks.push_back(remark);
    }
    if (one.unjudged > 0) {
      total.why_unjudged = one.why_unjudged;
      kernel->unjudged.push_back(name);
    } else if (!one.trouble.empty()) {
      troubles_.push_back(name + ": " + one.trouble);
    }
    if (one.findings.empty()) return;
    const std::string likeness = likeness_of(one.findings.front());
    auto group = std::ranges::find(kernel->groups, likeness, &Group::likeness);
    if (group == kernel->groups.end()) group = kernel->groups.insert(group, {likeness});
    if (group->names.empty() || judged.work < group->work) {
      group->finding = std::move(one.findings.front());
      group->work = judged.work;
    }
    group->names.push_back(name);
  }

  std::string folder_;
  std::int64_t recordings_ = 0;
  std::vector<Kernel> kernels_;
  Names troubles_;
};

std::string comparison(std::span<const SubjectResult> results) {
  constexpr std::array kWords{"right", "wrong", "no verdict"};
  std::string text;
  for (const SubjectResult& result : results) {
    text += fmt::format("{:<12}{}\n", kWords.at(static_cast<std::size_t>(status_of(result))),
                        report::printable(result.subject));
  }
  return text;
}

}  // namespace

int judge(const Options& options) {
  leave_on_signals();
  const Stopwatch watch;
  const recording::Sources sources = recording::find_recordings(options.paths, options.recording);
  const bool alone = sources.found.size() == 1 && !sources.found.front().from_exported_folder;
  if (options.out) prepare_folder(*options.out);
  Result result{.command = "judge", .oracle = std::string(name_of(options.oracle))};
  const auto add = [&](SubjectResult subject) {
    if (result.subjects.empty()) {
      if (!sources.passed_over.empty())
        subject.remarks.push_back("these files were not read, since they hold no tensors: " +
                                  some_of(sources.passed_over));
      say(options, fmt::format("attnfuzz {} judge: {}, {} oracle\n", ATTNFUZZ_VERSION,
                               counted(std::ssize(sources.found), "recording"), result.oracle));
    }
    say(options, "\n" + report::subject_text(result.subjects.emplace_back(std::move(subject)), in_colour(),
                                             options.verbose));
  };

  std::map<std::string, ExportedRun> exported;
  for (const Source& source : sources.found) {
    if (source.from_exported_folder) {
      const std::string folder = source.path.parent_path();
      exported.try_emplace(folder, folder).first->second.judge(options, source);
      continue;
    }
    try {
      for (Judged& judged : judge_recording(options, source)) add(std::move(judged.result));
    } catch (const Error& error) {
      if (alone) throw Error(source.path.string() + ": " + error.what());
      add({.subject = source.path, .trouble = error.what()});
    }
  }
  for (auto& [folder, run] : exported) {
    const auto missing = sources.missing.find(folder);
    for (SubjectResult& subject : run.finish(missing == sources.missing.end() ? Names() : missing->second))
      add(std::move(subject));
  }
  if (result.subjects.size() > 1) say(options, "\n" + comparison(result.subjects));
  result.seconds = watch.seconds();
  return conclude(options, result);
}

}  // namespace attnfuzz::driver
