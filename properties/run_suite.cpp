#include "properties/run_suite.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "harness/interrupt.hpp"
#include "problem/describe.hpp"
#include "problem/error.hpp"
#include "problem/shapes.hpp"
#include "problem/stopwatch.hpp"
#include "properties/trial_stream.hpp"

namespace attnfuzz {
namespace {

constexpr const char* kSavedCases = "saved-cases";

PropertyCount& count_of(SubjectResult& result, const std::string& property) {
  const auto found = std::find_if(result.properties.begin(), result.properties.end(),
                                  [&](const PropertyCount& count) { return count.name == property; });
  return found != result.properties.end() ? *found : result.properties.emplace_back(property);
}

void record(const Outcome& outcome, const std::string& property, SubjectResult& result) {
  const bool memory_fault =
      outcome.failed_with(Fault::changed_input) || outcome.failed_with(Fault::stray_write);
  PropertyCount& own = count_of(result, property);
  ++own.cases;
  own.failed += outcome.failure ? 1 : 0;
  own.compared_bitwise += outcome.compared_calls > 0 ? 1 : 0;
  PropertyCount& memory = count_of(result, kMemoryProperty);
  memory.cases +=
      memory_fault || outcome.tally.judged + outcome.tally.not_judged > 0 || !outcome.failure ? 1 : 0;
  memory.failed += memory_fault ? 1 : 0;

  ++(outcome.failure ? result.failed : result.passed);
  result.sampled += outcome.sampled ? 1 : 0;
  result.unlike_vllm += outcome.unlike_vllm ? 1 : 0;
  result.tally += outcome.tally;
  if (outcome.failure) return;
  for (const Feature feature : outcome.exercised.members()) ++result.features[feature];
}

/// Runs `body`, and turns whatever ends it early into the result's trouble.
void guarded(SubjectResult& result, const std::function<void()>& body) {
  const Stopwatch watch;
  try {
    body();
    if (interrupted()) result.trouble = "interrupted";
  } catch (const Interrupted&) {
    result.trouble = "interrupted";
  } catch (const Error& error) {
    result.trouble = error.what();
  }
  result.seconds += watch.seconds();
}

}  // namespace

SubjectResult empty_result(const Subject& subject) {
  SubjectResult result{.subject = subject.label, .contract = contract_text(subject.contract)};
  for (const Feature feature : subject.contract.features.members()) result.features[feature] = 0;
  return result;
}

void run_suite(const Subject& subject, const WorkerSettings& worker, const SuiteSettings& settings,
               const SuiteObserver& observer, SubjectResult& result) {
  const CaseSource source(subject.contract, settings.seed, settings.properties);
  for (const Property* property : source.properties()) count_of(result, property->name);
  guarded(result, [&] {
    if (source.properties().empty()) throw Error("the contract lacks what the chosen properties need");
    const Stopwatch watch;
    TrialStream trials(subject, worker, source, {settings.shard - 1, settings.shards, settings.cases},
                       settings.jobs);
    Worker spare(subject, worker);
    result.device = spare.device_name();
    Triage triage(spare, result.findings, observer.keep);
    while (auto trial = trials.next()) {
      if (!trial->outcome) {
        ++result.too_large;
        continue;
      }
      record(*trial->outcome, trial->drawn.property->name, result);
      observer.progress(result);
      if (const auto& failure = trial->outcome->failure)
        triage.add({trial->drawn.c, *failure, trial->drawn.property->name, trial->index});
      if (triage.exhausted()) {
        result.remarks.push_back(fmt::format("stopped after {}: failures were taking too long to sort",
                                             counted(result.passed + result.failed, "case")));
        return;
      }
      if (interrupted() || (settings.seconds && watch.seconds() >= *settings.seconds)) return;
    }
  });
}

void run_saved(const Subject& subject, const WorkerSettings& worker, std::span<const SavedCase> cases,
               Outsiders outsiders, const SuiteObserver& observer, SubjectResult& result) {
  guarded(result, [&] {
    Worker runner(subject, worker);
    result.device = runner.device_name();
    for (const SavedCase& saved : cases) {
      const auto line = breach(subject.contract, saved.c);
      if (line && outsiders == Outsiders::skip) {
        ++result.outside;
        continue;
      }
      if (work_of(saved.c) > subject.contract.max_work) {
        ++result.too_large;
        continue;
      }
      const Outcome outcome = runner.run(saved.c);
      if (line && outcome.failed_with(Fault::refusal)) {
        ++result.outside;
        result.remarks.push_back(
            fmt::format("{} was refused, as it may be ({}): {}", saved.file, *line, outcome.failure->detail));
        continue;
      }
      record(outcome, kSavedCases, result);
      observer.progress(result);
      if (!outcome.failure) continue;
      Finding finding{.property = property_failed(*outcome.failure, saved.c, kSavedCases),
                      .failure = *outcome.failure,
                      .smallest = saved.c,
                      .needs = needs_of(saved.c, subject.contract),
                      .contract_hint = line ? "the case is outside the contract: " + *line : "",
                      .file = saved.file};
      observer.keep(finding);
      result.findings.push_back(std::move(finding));
    }
  });
}

}  // namespace attnfuzz
