#include "driver/triage/diagnose.hpp"

#include <algorithm>

#include "harness/worker/interrupt.hpp"
#include "properties/operations.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

constexpr int kTriesToFail = 3;

bool is_wrong_value(const std::optional<Failure>& failure) { return failure && is_numerical(failure->fault); }

class Diagnosis {
 public:
  Diagnosis(Worker& worker, Finding& finding)
      : worker_(worker),
        finding_(finding),
        case_(finding.smallest),
        index_(finding.failure.call),
        outside_(violation(worker.subject().contract, case_)) {}

  void explain() {
    std::vector<FurtherCase> trials = further_cases_for(case_, index_, worker_.subject().contract,
                                                        [&](const Case& c) { return can_run(c); });
    for (int tries = kTriesToFail; tries > 0;) {
      const Outcome outcome = worker_.observe(case_, index_, Purpose::failing);
      if (!is_wrong_value(outcome.failure) || outcome.failure->call != index_) {
        --tries;
        worker_.stop();
        continue;
      }
      const auto fatal = std::find_if(trials.begin(), trials.end(), [&](const FurtherCase& trial) {
        return worker_.observe(trial.c, index_, trial.purpose).ends_worker();
      });
      if (fatal == trials.end()) {
        // An element that was never written, under an infinite bound, has nothing to explain.
        if (Explanation found = worker_.explain(); !found.where.empty())
          finding_.explanation = std::move(found);
        return;
      }
      // What the worker had kept went with it. The later trials of that kind would most likely end it too.
      trials.erase(fatal, std::find_if(fatal, trials.end(), [&](const FurtherCase& trial) {
                     return trial.purpose != fatal->purpose;
                   }));
    }
  }

  void find_needs() {
    for (const Feature feature : finding_.needs.members()) {
      const Case without = without_feature(case_, feature, worker_.subject().contract);
      if (!can_run(without) || features_used(without).has(feature)) continue;
      const Outcome outcome = worker_.run(without);
      const bool same = outcome.failed_with(finding_.failure.fault) ||
                        (is_wrong_value(outcome.failure) && is_wrong_value(finding_.failure));
      finding_.passes_without.set(feature, !outcome.failure && !outcome.skipped);
      finding_.fails_without.set(feature, same);
    }
  }

  /// Else a stale scale would pass for one that is always ignored.
  void try_alone() {
    if (index_ == 0 || !finding_.explanation) return;
    const Case alone = call_alone(case_, index_);
    if (!can_run(alone)) return;
    worker_.stop();
    const Outcome outcome = worker_.run(alone);
    if (outcome.failure || outcome.skipped) return;
    for (Cause& cause : finding_.explanation->causes) cause.text.insert(0, "after an earlier call, ");
    finding_.explanation->where.emplace_back(
        "alone in a fresh worker the call is right, so an earlier one leaves something behind");
  }

  /// What such a case leaves in a process must not reach another finding's runs, nor theirs this one.
  void isolate() {
    if (sizes_of(case_).size() > 1 || outside_) worker_.stop();
  }

 private:
  bool can_run(const Case& c) const {
    if (!is_valid(c) || !worker_.affords(c)) return false;
    const auto line = violation(worker_.subject().contract, c);
    return !line || line == outside_;
  }

  Worker& worker_;
  Finding& finding_;
  const Case& case_;
  int index_;
  std::optional<std::string> outside_;
};

}  // namespace

std::optional<std::string> diagnose(Worker& worker, Finding& finding) {
  if (finding.smallest.empty() || finding.failure.fault == Fault::hang) return std::nullopt;
  try {
    Diagnosis diagnosis(worker, finding);
    diagnosis.isolate();
    if (is_wrong_value(finding.failure)) diagnosis.explain();
    // That a case passed says nothing of a fault that comes and goes.
    if (finding.reproduced == finding.reruns) {
      diagnosis.find_needs();
      diagnosis.try_alone();
    }
    diagnosis.isolate();
  } catch (const Interrupted&) {
    return "the search for a cause was interrupted";
  } catch (const Error& error) {
    return std::string("the search for a cause ended early: ") + error.what();
  }
  return std::nullopt;
}

}  // namespace attnfuzz
