#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "driver/judge/judge_recording.hpp"
#include "driver/session.hpp"
#include "driver/shards/join_results.hpp"
#include "recording/folders.hpp"
#include "report/scope.hpp"
#include "report/text.hpp"
#include "support/stopwatch.hpp"
#include "support/text_file.hpp"
#include "support/words.hpp"

namespace attnfuzz::driver {
namespace {

using recording::Judged;
using recording::Source;
using Names = std::vector<std::string>;

/// Signals exit at once, because the oracle cannot be interrupted and there is nothing to clean up.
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

/// Judges an exported folder as cases of one kernel, so failures with the same cause become one finding.
class ExportedRun {
 public:
  explicit ExportedRun(std::string folder) : folder_(std::move(folder)) {}

  void judge(const Options& options, const Source& source) {
    ++recordings_;
    const recording::Flags& flags = options.recording;
    for (const std::string& output : flags.outputs) kernel_of(output);
    if (judge_present(options, source)) return;
    if (flags.outputs.empty()) kernel_of("").without_output.push_back(source.path.filename());
    // Judge the outputs one by one, so that a kernel whose output is missing does not hold up the others.
    for (std::size_t i = 0; i < flags.outputs.size(); ++i) {
      Options one = options;
      one.recording.outputs = {flags.outputs[i]};
      if (flags.lses.size() == flags.outputs.size()) one.recording.lses = {flags.lses[i]};
      if (!judge_present(one, source))
        kernel_of(flags.outputs[i]).without_output.push_back(source.path.filename());
    }
  }

  std::vector<SubjectResult> finish(const Names& missing) {
    if (kernels_.empty()) kernels_.emplace_back();
    std::vector<SubjectResult> results;
    for (Kernel& kernel : kernels_) {
      SubjectResult& result = results.emplace_back(std::move(kernel.result));
      result.subject = kernels_.size() > 1 ? folder_ + ":" + kernel.output : folder_;
      Names errors = errors_;
      if (!kernel.without_output.empty()) {
        errors.insert(
            errors.begin(),
            fmt::format(
                "no output yet in {} of {}: {}\nAdd them, or delete the cases that the kernel does not take",
                kernel.without_output.size(), counted(recordings_, "recording"),
                some_of(kernel.without_output)));
      }
      // Some generated values are so extreme that the error bound is useless. The user cannot fix that, so as
      // in `check`, such cases prevent a verdict only if they are the majority.
      if (!kernel.unjudged.empty())
        result.remarks.push_back("too little of the output could be judged in " + some_of(kernel.unjudged));
      if (!kernel.without_lse.empty())
        result.remarks.push_back("no log-sum-exp was saved, so none was judged, in " +
                                 some_of(kernel.without_lse));
      result.trouble = fmt::format("{}", fmt::join(errors, "\n"));
      if (!missing.empty())
        result.remarks.push_back("these exported cases are missing from the folder: " + some_of(missing));
      for (Group& group : kernel.groups) {
        if (group.names.size() > 1)
          result.remarks.push_back(
              fmt::format("{} fail {}: {}. The finding shows the smallest of them",
                          counted(std::ssize(group.names), "recording"),
                          group.finding.explanation && group.finding.explanation->causes.empty()
                              ? "with no known cause, so their causes may differ"
                              : "in the same way",
                          some_of(group.names)));
        group.finding.failing_cases = std::ssize(group.names);
        result.findings.push_back(std::move(group.finding));
      }
    }
    return results;
  }

 private:
  struct Group {
    std::string signature;
    Finding finding;
    double work = 0;
    Names names;
  };
  struct Kernel {
    std::string output;
    SubjectResult result;
    std::vector<Group> groups;
    Names without_output;
    Names without_lse;
    Names unjudged;
  };

  Kernel& kernel_of(const std::string& output) {
    const auto found = std::ranges::find(kernels_, output, &Kernel::output);
    return found != kernels_.end() ? *found : kernels_.emplace_back(Kernel{output});
  }

  /// Returns false if an output is missing.
  bool judge_present(const Options& options, const Source& source) {
    const std::string name = source.path.filename();
    try {
      for (Judged& judged : judge_recording(options, source)) add(std::move(judged), name);
    } catch (const recording::NoOutput&) {
      return false;
    } catch (const Error& error) {
      errors_.push_back(name + ": " + error.what());
    }
    return true;
  }

  static std::string signature_of(const Finding& finding) {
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
    SubjectResult& one = judged.result;
    add_counts_and_remarks(kernel->result, one);
    report::add_caveats(kernel->result.scope.excluded, one.scope.excluded);
    if (one.tally.judged > 0 && one.tally.lse_judged + one.tally.lse_not_judged == 0 && !judged.has_no_lse)
      kernel->without_lse.push_back(name);
    if (one.unjudged > 0) {
      kernel->unjudged.push_back(name);
    } else if (!one.trouble.empty()) {
      errors_.push_back(name + ": " + one.trouble);
    }
    if (one.findings.empty()) return;
    const std::string signature = signature_of(one.findings.front());
    auto group = std::ranges::find(kernel->groups, signature, &Group::signature);
    if (group == kernel->groups.end()) group = kernel->groups.insert(group, {signature});
    if (group->names.empty() || judged.work < group->work) {
      group->finding = std::move(one.findings.front());
      group->work = judged.work;
    }
    group->names.push_back(name);
  }

  std::string folder_;
  std::int64_t recordings_ = 0;
  std::vector<Kernel> kernels_;
  Names errors_;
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
