#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <climits>
#include <deque>

#include "driver/fuzz/finding.hpp"
#include "driver/session.hpp"
#include "driver/suite/result_counter.hpp"
#include "support/stopwatch.hpp"
#include "support/text_file.hpp"
#include "support/words.hpp"

namespace attnfuzz::driver {
namespace {

namespace fs = std::filesystem;

const fuzz::TargetInfo& target_named(const std::string& name) {
  std::vector<const char*> names;
  for (const fuzz::TargetInfo& target : fuzz::kTargets) {
    if (target.name == name) return target;
    names.push_back(target.name);
  }
  throw Error(fmt::format("there is no fuzz target named {}, only: {}", name, fmt::join(names, ", ")));
}

bool needs_worker(const Options& options) {
  return !options.subjects.empty() || options.device == DeviceChoice::cuda ||
         !options.contract_file.empty() || options.oracle != oracle::Precision::fp64;
}

FoundSubjects subjects_for(const Options& options, const fuzz::TargetInfo& target) {
  if (!needs_worker(options)) {
    Subject built_in{.label = target.name};
    built_in.contract->features = {};
    return {{built_in}};
  }
  const auto* operation =
      std::ranges::find(Operations::kInfos, std::string_view(target.name), &OperationInfo::fuzz_target);
  if (operation == Operations::kInfos.end() || options.input) {
    throw Error(
        fmt::format("{} runs only the code that is built into the fuzz target, so it takes no --subject, "
                    "--device cuda, --contract or --oracle",
                    options.input ? "--replay" : target.name));
  }
  if (!operation->has_tensors && options.device == DeviceChoice::cuda)
    throw Error(fmt::format("{} runs on the host, not on a GPU", operation->subject));
  Options chosen = options;
  if (options.subjects.empty()) {
    // This uses their own contracts, because a --contract would give them all one operation.
    for (const Subject& subject : find_subjects({.device = options.device}).subjects) {
      if (&subject.contract.operation() == operation) chosen.subjects.push_back(subject.label);
    }
  }
  FoundSubjects found = find_subjects(chosen);
  for (const Subject& subject : found.subjects) {
    if (const OperationInfo& own = subject.contract.operation(); &own != operation)
      throw Error(fmt::format("{}: the target {} is for {}; for {}, fuzz {}", subject.label, target.name,
                              operation->subject, own.subject, own.fuzz_target));
  }
  return found;
}

/// Counts only the child processes that have ended.
double children_cpu_seconds() {
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  const auto seconds = [](timeval time) { return static_cast<double>(time.tv_sec) + 1e-6 * time.tv_usec; };
  return seconds(usage.ru_utime) + seconds(usage.ru_stime);
}

std::int64_t files_in(const fs::path& folder) {
  std::error_code ignored;
  return std::distance(fs::directory_iterator(folder, ignored), fs::directory_iterator());
}

/// The fuzzing processes of one run. They share new inputs through the corpus folder.
class FuzzJobs {
 public:
  FuzzJobs(const Options& options, const FuzzProgram& program, const std::optional<fs::path>& seeds)
      : corpus_(fs::absolute(options.corpus ? fs::path(*options.corpus) : program.scratch() / "corpus")) {
    prepare_folder(corpus_);
    const std::int64_t cases = options.cases.value_or(INT64_MAX / 2);
    const auto jobs = static_cast<int>(std::min<std::int64_t>(options.jobs.value_or(1), cases));
    for (int i = 0; i < jobs; ++i) {
      // The seed is never 0, which libFuzzer would replace with one from the clock.
      Command arguments{fmt::format("-seed={}", 1 + mix_bits(mix_bits(options.seed) + i) % (INT_MAX - 1)),
                        fmt::format("-max_len={}", program.target().max_bytes),
                        fmt::format("-reload={}", jobs > 1 ? 5 : 0), corpus_.string()};
      if (seeds) arguments.push_back(seeds->string());
      jobs_.emplace_back(program, std::to_string(i), arguments, (cases + i) / jobs);
    }
  }

  /// When the time is up, each job still finishes its current input, so that a hang in it is reported.
  std::optional<FailedInput> run(std::optional<double> seconds,
                                 const std::function<void(std::int64_t)>& report_progress) {
    for (bool running = true; running;) {
      running = false;
      const bool time_is_up = seconds && watch_.seconds() >= *seconds;
      std::int64_t executions = 0;
      for (FuzzJob& job : jobs_) {
        if (time_is_up) job.shared().limit = 0;
        executions += job.shared().executions;
      }
      report_progress(executions);
      for (FuzzJob& job : jobs_) {
        if (!job.has_ended()) {
          running = true;
        } else if (auto failed = job.failure()) {
          return failed;
        }
      }
    }
    return std::nullopt;
  }

  /// Kills the remaining jobs, and adds the counts of all jobs to the result.
  void finish(SubjectResult& result) {
    for (FuzzJob& job : jobs_) job.kill();
    *result.fuzzing = {.jobs = static_cast<int>(jobs_.size()),
                       .seconds = watch_.seconds(),
                       .cpu_seconds = children_cpu_seconds() - cpu_before_,
                       .kept = files_in(corpus_)};
    result.passed = 0;
    for (const FuzzJob& job : jobs_) add(job.shared(), result);
  }

 private:
  static void add(const fuzz::SharedFuzzState& shared, SubjectResult& result) {
    result.fuzzing->executions += shared.executions;
    result.fuzzing->reached += shared.reached;
    result.tally += shared.tally;
    result.scope.tested.add(shared.tested.get());
    result.unjudged += shared.unjudged;
    if (shared.unjudged > 0) result.why_unjudged = shared.why_unjudged.get();
    result.too_large += shared.too_large;
    result.unlike_vllm += shared.unlike_vllm;
    for (std::size_t i = 0; i < shared.kinds.size() && !shared.kinds[i].name.get().empty(); ++i) {
      if (i == result.properties.size()) result.properties.push_back({shared.kinds[i].name.get()});
      result.properties[i].cases += shared.kinds[i].passed;
      result.passed += shared.kinds[i].passed;
    }
    for (const Feature feature : every<Feature>()) {
      const std::int64_t count = shared.features[static_cast<std::size_t>(feature)];
      if (count > 0) result.features[feature] += count;
    }
  }

  fs::path corpus_;
  Stopwatch watch_;
  double cpu_before_ = children_cpu_seconds();
  std::deque<FuzzJob> jobs_;
};

void search(const Options& options, const FuzzProgram& program, const Subject* subject,
            std::optional<double> seconds, const SuiteObserver& observer, SubjectResult& result) {
  const auto seeds = options.no_seeds ? std::nullopt : find_seeds(program.target());
  if (!seeds && !options.no_seeds)
    result.remarks.emplace_back(
        "started without seeds; set ATTNFUZZ_CORPUS to the corpus/fuzz folder of a checkout");
  if (subject != nullptr) result.device = Worker(*subject, worker_settings(options)).device_name();
  FuzzJobs jobs(options, program, seeds);
  std::optional<FailedInput> failed;
  catch_errors(result, [&] {
    failed = jobs.run(seconds, [&](std::int64_t executions) {
      result.passed = executions;
      observer.progress(result);
    });
  });
  jobs.finish(result);
  if (result.fuzzing->executions == 0 && result.trouble.empty())
    result.trouble = "the time was up before anything was executed";
  // A fuzzer has no directed cases. A timed run with fewer executions than this may have missed features, so
  // it passes only if it exercised all those that change the answer.
  constexpr std::int64_t kEnoughExecutions = 1000;
  const std::int64_t wanted = std::min(options.cases.value_or(kEnoughExecutions), kEnoughExecutions);
  if (subject != nullptr && seconds && result.fuzzing->executions < wanted)
    result.cut_off = subject->contract->features & kMathFeatures;
  if (!failed) return;
  ++result.failed;
  catch_errors(result, [&] {
    PropertyCount& count = ResultCounter(result, {}).count_of(program.show(failed->bytes).kind);
    ++count.cases;
    ++count.failed;
  });
  add_finding(options, program, subject, *failed, observer, result);
}

}  // namespace

int fuzz(const Options& options) {
  const fuzz::TargetInfo& target = target_named(options.target);
  find_fuzz_program(target);
  if (options.out) prepare_folder(*options.out);
  const FoundSubjects found = subjects_for(options, target);

  std::optional<double> seconds =
      options.cases ? options.seconds : options.seconds.value_or(kDefaultFuzzSeconds);
  std::string banner =
      fmt::format("{}, seed {}, {}", target.name, options.seed, counted(options.jobs.value_or(1), "job"));
  if (options.cases) banner += ", " + counted(*options.cases, "execution");
  if (seconds) {
    banner += fmt::format(", {:g} s in all", *seconds);
    *seconds /= static_cast<double>(found.subjects.size());
  }
  if (options.input) banner = fmt::format("{}, one input", target.name);

  const auto run = [&](const Subject& subject, const SuiteObserver& observer, SubjectResult& result) {
    const Stopwatch watch;
    const Subject* driven = needs_worker(options) ? &subject : nullptr;
    result.fuzzing.emplace();
    if (driven == nullptr) result.device = "the CPU, under sanitizers";
    catch_errors(result, [&] {
      const FuzzProgram program(options, target, driven);
      if (options.input) return replay_input(options, program, result);
      search(options, program, driven, seconds, observer, result);
    });
    result.seconds = watch.seconds();
  };
  return conclude(options, run_subjects(options, found, "fuzz", banner, options.cases.value_or(0), run));
}

}  // namespace attnfuzz::driver
