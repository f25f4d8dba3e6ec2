#include "driver/suite/run_suite.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "driver/shards/join_results.hpp"
#include "driver/suite/out_of_contract.hpp"
#include "driver/suite/result_counter.hpp"
#include "driver/suite/trial_stream.hpp"
#include "driver/triage/diagnose.hpp"
#include "harness/worker/interrupt.hpp"
#include "support/stopwatch.hpp"
#include "support/words.hpp"

namespace attnfuzz {
namespace {

constexpr const char* kSavedCases = "saved-cases";
constexpr double kCheckpointSeconds = 1;

FailingCase failing_case(const Trial& trial, const CaseSource& source) {
  const auto history = [&source, indices = trial.earlier] {
    std::vector<Case> cases;
    cases.reserve(indices.size());
    for (const std::int64_t index : indices) cases.push_back(source.at(index).c);
    return cases;
  };
  return {trial.drawn.c, *trial.outcome->failure, trial.drawn.property->name, trial.index,
          history,       trial.drawn.is_large};
}

class Checkpoints {
 public:
  Checkpoints(const SuiteObserver& observer, const SubjectResult& result, const SuitePosition& start)
      : observer_(observer),
        result_(result),
        seconds_before_(start.seconds),
        position_(start),
        saved_findings_(findings()) {}

  double seconds() const { return seconds_before_ + watch_.seconds(); }

  void advance(std::int64_t next_case, int triage_cost) {
    position_ = {next_case, triage_cost};
    if (findings() != saved_findings_ || watch_.seconds() >= saved_at_ + kCheckpointSeconds) save();
  }

  /// Returns the next trial, and checkpoints a failure at once. The result must be unchanged since advance().
  std::optional<Trial> next_of(TrialStream& trials) {
    std::optional<Trial> trial;
    try {
      trial = trials.next();
    } catch (const Interrupted&) {
      save();
      throw;
    }
    if (trial && position_.failed) {
      trial->outcome = position_.failed;
      trial->earlier = position_.earlier;
    } else if (trial && trial->outcome && trial->outcome->failure &&
               !trial->outcome->failed_with(Fault::hang)) {
      // A hang is not saved, because it counts only if it happens again.
      position_.failed = trial->outcome;
      position_.earlier = trial->earlier;
      save();
    }
    return trial;
  }

 private:
  void save() {
    position_.seconds = seconds();
    if (observer_.checkpoint) observer_.checkpoint(result_, position_);
    saved_findings_ = findings();
    saved_at_ = watch_.seconds();
  }

  std::size_t findings() const { return result_.findings.size() + result_.outside_findings.size(); }

  const SuiteObserver& observer_;
  const SubjectResult& result_;
  Stopwatch watch_;
  double seconds_before_;
  SuitePosition position_;
  std::size_t saved_findings_;
  double saved_at_ = 0;
};

CaseSource source_of_cases(const Subject& subject, const WorkerSettings& worker,
                           const SuiteSettings& settings, SubjectResult& result) {
  RunScale scale = scale_for(Worker(subject, worker));
  if (!settings.like.empty()) {
    LikeModel model = model_like(settings.like, &subject.contract);
    scale.like = std::move(model.shapes);
    result.scope.like = std::move(model.description);
  }
  CaseSource source(subject.contract, settings.seed, settings.properties, scale);
  if (subject.has_default_budget) source.thin_large_cases();
  if (source.properties().empty()) throw Error("the contract lacks what the chosen properties need");
  return source;
}

/// `reached` follows the index of the next case, so that it is known however the run ends.
void run_generated(const Subject& subject, const WorkerSettings& worker, const SuiteSettings& settings,
                   const SuiteObserver& observer, const CaseSource& source, std::int64_t& reached,
                   SubjectResult& result) {
  ResultCounter counter(result, settings.known);
  for (const Property* property : source.properties()) {
    if (!property->leaves_contract) counter.count_of(property->name);
  }
  const SuitePosition start = settings.from.value_or(SuitePosition{settings.shard - 1});
  Checkpoints checkpoints(observer, result, start);
  const WorkerSettings searching = with_standbys(worker, settings.jobs);
  HeadStarts head_starts(subject, searching, counter.excuse(), observer.foresee);
  // Two cores are busy enough with one investigation and the search.
  const bool looks_ahead = settings.jobs > 2 && !settings.fail_fast;
  const auto on_failure = [&](const Trial& trial) {
    if (looks_ahead) head_starts.offer(failing_case(trial, source));
  };
  TrialStream trials(subject, worker, source, {start.next_case, settings.shards, settings.cases},
                     settings.jobs, settings.gpus, on_failure);
  Worker triage_worker(subject, searching);
  Triage triage(triage_worker, result.findings, observer.keep, counter.excuse());
  triage.use(head_starts);
  triage.add_cost(start.triage_cost);
  if (observer.shrinking) triage.announce_with(std::cref(observer.shrinking));
  if (!settings.shrink) triage.skip_shrinking();
  OutsideCases outside(subject, searching, result, observer, counter.excuse());
  const std::string stopped =
      settings.shards > 1 ? fmt::format("shard {}/{} stopped", settings.shard, settings.shards) : "stopped";
  const Property& main = main_property(subject.contract.operation());
  const auto is_new_failure = [&](const Trial& trial) {
    const Property* property = trial.drawn.property->leaves_contract ? &main : trial.drawn.property;
    result.thinned += trial.drawn.is_thinned ? 1 : 0;
    return counter.record(trial.drawn.c, *trial.outcome, property->name);
  };
  // Workers run ahead of this loop. If the run ends early with no finding, report a failure that they saw.
  const auto keep_failure_ahead = [&] {
    for (const Trial& trial : trials.failures_ahead()) {
      if (result.findings.empty() && is_new_failure(trial)) triage.add(failing_case(trial, source));
    }
  };
  const auto next_trial = [&] {
    try {
      return checkpoints.next_of(trials);
    } catch (const Interrupted&) {
      keep_failure_ahead();
      throw;
    }
  };
  while (const auto trial = next_trial()) {
    const auto& [property, c, is_thinned, is_large] = trial->drawn;
    reached = std::min(trial->index + settings.shards, settings.cases);
    if (!trial->device.empty()) add_device(result, trial->device);
    if (!trial->outcome && !triage_worker.affords(c)) {
      ++result.too_large;
    } else if (!trial->outcome && !property->leaves_contract) {
      // A generated case can violate the contract by accident, as when a few huge pages need far offsets.
      ++result.outside;
    } else if (!trial->outcome) {
      if (const auto inside = outside.run(c, property->name, trial->index)) {
        if (counter.record(inside->c, {inside->failure}, main.name)) triage.add(*inside);
      }
    } else if (is_new_failure(*trial)) {
      observer.progress(result);
      if (settings.fail_fast) trials.close();
      triage.add(failing_case(*trial, source));
    }
    observer.progress(result);
    if (settings.fail_fast &&
        (!result.findings.empty() || (settings.strict && !result.outside_findings.empty()))) {
      result.remarks.push_back(stopped + " at the first finding");
      return;
    }
    if (triage.exhausted()) {
      result.remarks.push_back(
          fmt::format("{} after {}: shrinking and grouping the failures was taking too long", stopped,
                      counted(result.passed + result.failed, "case")));
      return;
    }
    // An interrupt may have cut shrinking short. Do not advance, so that a resumed run repeats this case.
    if (interrupted()) return keep_failure_ahead();
    const std::int64_t next_case = trial->index + settings.shards;
    checkpoints.advance(next_case, triage.cost());
    if (settings.seconds && checkpoints.seconds() >= *settings.seconds && next_case < settings.cases) {
      result.cut_off = source.awaited(next_case, settings.shards);
      return keep_failure_ahead();
    }
  }
}

void run_one_saved(Worker& worker, int jobs, const SavedCase& saved, bool is_users,
                   const SuiteObserver& observer, ResultCounter& counter, SubjectResult& result) {
  const Contract& contract = worker.subject().contract;
  const auto line = violation(contract, saved.c);
  const Outcome outcome = worker.run(saved.c);
  if (line || outcome.may_leave_cuda_error()) worker.stop();
  if (is_users && !outcome.failure && !outcome.unjudged.empty())
    result.trouble = saved.file + ": " + outcome.unjudged;
  if (line && outcome.failure) {
    ++result.outside;
    // `check` saves these cases beside its findings. They were never evidence, so none is missing.
    result.meant_for_others += saved.c.note.starts_with("just-outside:") ? 1 : 0;
  } else if (!counter.record(saved.c, outcome, kSavedCases)) {
    return;
  }
  if (line && outcome.failed_with(Fault::refusal)) {
    result.remarks.push_back(fmt::format("{} was refused, which the contract allows ({}): {}", saved.file,
                                         *line, outcome.failure->detail));
    return;
  }
  Finding finding{.property = kSavedCases,
                  .failure = *outcome.failure,
                  .smallest = saved.c,
                  .needs = needs_of(saved.c, contract),
                  .file = saved.file};
  finding.contract_hint = line ? contract_hint(finding, contract) : "";
  observer.keep(finding, [&](Finding& kept) {
    Worker diagnosing(worker.subject(), with_standbys(worker.settings(), jobs));
    return diagnose(diagnosing, kept);
  });
  if (outcome.failed_with(Fault::hang) && !worker.run(saved.c).failed_with(Fault::hang)) {
    throw Error(fmt::format("{} gave {} once, but not again, so the machine may be at fault", saved.file,
                            outcome.failure->detail));
  }
  (line ? result.outside_findings : result.findings).push_back(std::move(finding));
}

void timed(SubjectResult& result, bool strict, const std::function<void()>& body) {
  const Stopwatch watch;
  catch_errors(result, body);
  result.seconds += watch.seconds();
  if (!strict) return;
  // With --strict, failures just outside the contract are findings like any other.
  for (Finding& finding : std::exchange(result.outside_findings, {})) {
    result.failed += finding.failing_cases;
    result.findings.push_back(std::move(finding));
  }
}

}  // namespace

SubjectResult empty_result(const Subject& subject) {
  SubjectResult result{.subject = subject.label, .contract = contract_text(subject.contract)};
  result.scope.untested = subject.untested;
  for (const Feature feature : subject.contract->features.members()) result.features[feature] = 0;
  return result;
}

void run_suite(const Subject& subject, const WorkerSettings& worker, const SuiteSettings& settings,
               const SuiteObserver& observer, SubjectResult& result) {
  std::optional<CaseSource> source;
  std::int64_t reached = settings.from ? std::min(settings.from->next_case, settings.cases) : 0;
  timed(result, settings.strict, [&] {
    source = source_of_cases(subject, worker, settings, result);
    run_generated(subject, worker, settings, observer, *source, reached, result);
  });
  if (source) result.scope.coverage.possible = source->possible_in(reached);
  if (settings.from) result.seconds += settings.from->seconds;
}

void run_saved(const Subject& subject, const WorkerSettings& worker, std::span<const SavedCase> cases,
               OutOfContract out_of_contract, const SuiteSettings& settings, const SuiteObserver& observer,
               SubjectResult& result) {
  timed(result, settings.strict, [&] {
    Worker runner(subject, worker);
    result.device = runner.device_name();
    ResultCounter counter(result, settings.known);
    for (const SavedCase& saved : cases) {
      const auto line =
          out_of_contract == OutOfContract::run ? std::nullopt : violation(subject.contract, saved.c);
      const bool is_users = out_of_contract != OutOfContract::corpus;
      if (line && !(is_users && settings.strict && is_at_most_just_outside(subject.contract, saved.c))) {
        ++result.outside;
        result.meant_for_others += out_of_contract == OutOfContract::name ? 0 : 1;
        if (out_of_contract == OutOfContract::name)
          result.remarks.push_back(fmt::format("{} was skipped: {}", saved.file, *line));
      } else if (!runner.affords(saved.c)) {
        ++result.too_large;
        result.meant_for_others += is_users ? 0 : 1;
        if (is_users)
          result.trouble = saved.file +
                           ": was not run, because it needs more work than the contract's \"max_work\" or a "
                           "sanitizer allows";
      } else {
        run_one_saved(runner, settings.jobs, saved, is_users, observer, counter, result);
      }
      observer.progress(result);
    }
    runner.stop();
  });
}

}  // namespace attnfuzz
