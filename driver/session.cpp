#include "driver/session.hpp"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "driver/output/finding_files.hpp"
#include "driver/output/scripts.hpp"
#include "driver/subjects/python_subjects.hpp"
#include "driver/suite/result_counter.hpp"
#include "driver/triage/finding.hpp"
#include "harness/worker/interrupt.hpp"
#include "harness/worker/profile.hpp"
#include "properties/case_source.hpp"
#include "properties/operations.hpp"
#include "report/bug_report.hpp"
#include "report/html.hpp"
#include "report/json.hpp"
#include "report/text.hpp"
#include "support/stopwatch.hpp"
#include "support/text_file.hpp"
#include "support/words.hpp"

namespace attnfuzz::driver {
namespace {

/// Probing counts a call that fails as supported. A short run may generate no similar case, so these calls
/// are run again to report them.
void run_failed_probes(const Options& options, const Subject& subject, const std::vector<Case>& probes,
                       const SuiteObserver& observer, SubjectResult& result) {
  for (const Case& c : probes) {
    if (!result.findings.empty() || !result.trouble.empty()) return;
    run_saved(subject, worker_settings(options), std::array{SavedCase{"", c}}, OutOfContract::corpus,
              suite_settings(options, subject), observer, result);
    for (Finding& finding : result.findings) finding.property = "probing";
  }
}

SubjectResult run_subject(const Options& options, Subject subject, std::int64_t planned,
                          const SubjectRun& run, Journal* journal, bool is_whole_check) {
  const Contract stated = subject.contract;
  ProbingNotes probes;
  SubjectResult unprobed{.subject = subject.label, .contract = contract_text(stated)};
  const int jobs = suite_settings(options, subject).jobs;
  const WorkerSettings probing = with_standbys(worker_settings(options), jobs);
  // Probing uses few workers, so those of the search get their GPU contexts meanwhile.
  const bool prepares = subject.forks && subject.device == DeviceKind::cuda && !stated->unstated.empty() &&
                        is_whole_check && subject.gpu.visible == 1 && options.sanitizer == Sanitizer::none;
  if (prepares) subject.forks->keep_ready(jobs);
  catch_errors(unprobed, [&] { subject.contract = probe_contract(subject, probing, &probes); });
  if (prepares) subject.forks->keep_ready(0);
  if (!unprobed.trouble.empty()) return unprobed;
  SubjectResult result = empty_result(subject);
  result.probed = !stated->unstated.empty();
  if (!subject.remark.empty()) result.remarks.push_back(subject.remark);
  if (result.probed) {
    result.remarks.push_back(fmt::format(
        "probing filled in the contract's {}. Any call that the subject does not refuse must be right.\n"
        "To see the contract: {} contract {}",
        stated->unstated.text(), options.program, path_word(subject.label) + calling_flags(options.calling)));
  }
  result.remarks.insert(result.remarks.end(), probes.remarks.begin(), probes.remarks.end());
  // If the contract claims descales, cases set them, so they are not untested parameters.
  if (subject.contract->has(Feature::descale))
    std::erase_if(result.scope.untested.parameters,
                  [](const auto& name) { return name.ends_with("_descale"); });
  if (subject.contract->has(Feature::deterministic))
    std::erase(result.scope.untested.parameters, "deterministic");
  // The code that is linked into a fuzz target has no library and no contract.
  if (!subject.library.empty()) result.scope.excluded = exclusions_of(stated, subject.contract);
  if (journal != nullptr) journal->restore(result);
  Progress progress(planned);
  Scripts scripts(subject);
  const auto keep = [&](Finding& finding, const Diagnose& diagnose) {
    std::optional<Script> script;
    try {
      if (finding.file.empty()) finding.file = save_case(options, finding);
      set_replay_line(options, subject.contract, replay_flags(options, subject), finding);
      script = scripts.of(finding);
      if (script) finding.script = save_script(options, finding, script->text);
      if (script && !script->shows_fault) {
        result.remarks.push_back(
            finding.script +
            (script->has_run
                 ? " was not seen to show its fault; `replay` has guard pages and streams that it lacks"
                 : " has not been run, because it is slow, would hang or needs a sanitizer"));
      }
    } catch (const Error& error) {
      result.remarks.emplace_back(error.what());
    } catch (const Interrupted&) {
      // Keep the finding without a script. The run is about to stop.
      return;
    }
    // For a fuzz target's linked code, add_finding() diagnoses the bundled kernel that failed.
    if (subject.library.empty() || options.no_shrink) return;
    if (auto remark = diagnose(finding)) result.remarks.push_back(*std::move(remark));
    try {
      save_refuting_case(options, finding);
      if (script && !finding.script.empty()) {
        script->versions.push_back(result.device);
        write_new_file(report::bug_report_path(finding),
                       report::bug_report(subject.label, finding, script->text, script->versions));
      }
    } catch (const Error& error) {
      result.remarks.emplace_back(error.what());
    }
    // The report may be minutes away. It follows at once with --fail-fast, and soon for saved cases.
    if (!options.json && !options.fail_fast && finding.case_index >= 0 && !is_unconfirmed_hang(finding))
      progress.announce(subject.label, finding);
  };
  SuiteObserver observer{keep, [&](const SubjectResult& so_far) { progress.update(so_far); }};
  observer.foresee = [&](const Finding& finding) { scripts.of(finding); };
  if (!options.json && !options.no_shrink) {
    observer.shrinking = [&](const FailingCase& failing) { progress.announce(subject.label, failing); };
  }
  if (journal != nullptr) observer.checkpoint = std::bind_front(&Journal::checkpoint, journal);
  run(subject, observer, result);
  if (is_whole_check) run_failed_probes(options, subject, probes.failed, observer, result);
  return result;
}

/// Writes the HTML page and returns a line with its path. Failing to write it does not change the verdict.
std::string write_page(const Options& options, const Result& result) {
  const auto saved_here = [](const Finding& finding) {
    return finding.case_index >= 0 && !finding.file.empty();
  };
  const bool saved = std::ranges::any_of(result.subjects, [&](const SubjectResult& subject) {
    return std::ranges::any_of(subject.findings, saved_here);
  });
  if (!options.out && !saved) return "";
  try {
    return "\nReport: " +
           report::printable(report::write_page(options.out.value_or(kDefaultOut), result).string());
  } catch (const Error& error) {
    std::fprintf(stderr, "attnfuzz: the HTML report was not written: %s\n",
                 report::printable(error.what()).c_str());
    return "";
  }
}

}  // namespace

void say(const Options& options, const std::string& text) {
  if (options.json) return;
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

std::string path_word(const std::string& path) {
  return report::shell_word(path.starts_with('-') ? "./" + path : path);
}

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

Gpus gpus_for(const Options& options, const FoundSubjects& found, std::optional<int> jobs) {
  if (std::ranges::count(found.subjects, DeviceKind::cuda, &Subject::device) == 0 || found.gpu.visible < 2)
    return {};
  const Command command = worker_settings(options).command;
  return find_gpus(std::getenv(kGpuVariable), jobs.value_or(usable_cores()),
                   [&](const std::string& gpu) { return probe_gpu(command, gpu).name; });
}

SuiteSettings suite_settings(const Options& options, const Subject& subject, const Gpus& gpus) {
  const bool on_gpu = subject.device == DeviceKind::cuda;
  // Each GPU worker needs a context of several hundred megabytes, and their kernels run one at a time. More
  // than eight pay only for a subject that compiles.
  const bool has_room = subject.gpu.bytes >= (std::int64_t{32} << 30U);
  const bool compiles = subject.contract->compiles() && subject.forks;
  const int per_gpu = has_room && compiles ? 16 : 8;
  const int most_workers = on_gpu ? per_gpu * std::max(static_cast<int>(gpus.used.size()), 1) : 64;
  return {.seed = options.seed,
          .shard = options.shard,
          .shards = options.shards,
          .jobs = options.jobs.value_or(std::min(usable_cores(), most_workers)),
          .properties = options.properties,
          .strict = options.strict,
          .fail_fast = options.fail_fast || options.no_shrink,
          .shrink = !options.no_shrink,
          .gpus = on_gpu ? gpus.used : std::vector<std::string>{}};
}

Result run_subjects(const Options& options, const FoundSubjects& found, const std::string& command,
                    const std::string& banner, std::int64_t planned, const SubjectRun& run,
                    Journal* journal) {
  const Stopwatch watch;
  Result result{command,       options.seed,  kGeneratorVersion, std::string(name_of(options.oracle)),
                options.shard, options.shards};
  say(options,
      fmt::format("attnfuzz {} {}: {}, {} oracle\n", ATTNFUZZ_VERSION, command, banner, result.oracle));
  if (!found.why_no_gpu.empty())
    say(options, fmt::format("Not on a GPU: {}.\n", report::printable(found.why_no_gpu)));
  if (journal != nullptr) say(options, journal->resume_notice());
  // Only a full `check` reports failed probes. Other commands and --property ask about specific cases.
  const bool is_whole_check = command == "check" && options.properties.empty() && options.shard == 1;
  for (const Subject& subject : found.subjects) {
    if (interrupted()) {
      result.trouble = interrupt_reason();
      break;
    }
    const auto work = [&] {
      return run_subject(options_for(options, found, subject), subject, planned, run, journal,
                         is_whole_check);
    };
    result.subjects.push_back(journal != nullptr ? journal->next_subject(work) : work());
    say(options, "\n" + report::subject_text(result.subjects.back(), in_colour(), options.verbose));
    if (subject.forks && (&subject == &found.subjects.back() || std::next(&subject)->forks != subject.forks))
      subject.forks->stop();
    if ((options.fail_fast || options.no_shrink) && !result.subjects.back().findings.empty()) break;
  }
  result.seconds = watch.seconds();
  if (journal != nullptr) journal->end(result);
  return result;
}

int conclude(const Options& options, const Result& result) {
  const std::string page = write_page(options, result);
  const std::string text =
      options.json ? report::result_json(result)
                   : page + "\n" + report::scope_text(result) + report::verdict_text(result, in_colour());
  // The Python package needs both the text and the JSON of the same run.
  if (const char* file = std::getenv("ATTNFUZZ_RESULT_FILE"))
    write_new_file(file, report::result_json(result));
  if (options.profile) std::fputs(profile_text().c_str(), stderr);
  std::fputs(text.c_str(), stdout);
  return static_cast<int>(status_of(result));
}

}  // namespace attnfuzz::driver
