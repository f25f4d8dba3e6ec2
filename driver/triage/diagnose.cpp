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
    std::vector<FurtherCase> further = further_cases_for(case_, index_, worker_.subject().contract,
                                                         [&](const Case& c) { return can_run(c); });
    for (int tries = kTriesToFail; tries > 0;) {
      const Outcome outcome = worker_.observe(case_, index_, Purpose::failing);
      if (!is_wrong_value(outcome.failure) || outcome.failure->call != index_) {
        --tries;
        worker_.stop();
        continue;
      }
      const auto fatal = std::ranges::find_if(further, [&](const FurtherCase& one) {
        return worker_.observe(one.c, index_, one.purpose).ends_worker();
      });
      if (fatal == further.end()) {
        // There is nothing to explain if the only fault is an unwritten element with an infinite bound.
        if (Explanation found = worker_.explain(); !found.where.empty())
          finding_.explanation = std::move(found);
        return;
      }
      // The worker died and lost its observations. Start again without the remaining cases of that purpose,
      // which would probably kill it too.
      const auto has_other_purpose = [&](const FurtherCase& one) { return one.purpose != fatal->purpose; };
      further.erase(fatal, std::find_if(fatal, further.end(), has_other_purpose));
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

  /// Runs the failing call alone, to tell stale state (such as an old scale) from an option that is ignored.
  void try_alone() {
    if (index_ == 0 || !finding_.explanation) return;
    const Case alone = call_alone(case_, index_);
    if (!can_run(alone)) return;
    worker_.stop();
    const Outcome outcome = worker_.run(alone);
    if (outcome.failure || outcome.skipped) return;
    for (Cause& cause : finding_.explanation->causes) cause.text.insert(0, "after an earlier call, ");
    finding_.explanation->where.emplace_back(
        "the call is right when it runs alone in a fresh worker, so an earlier call leaves some state "
        "behind");
  }

  /// A case with several calls, or outside the contract, may leave state in the process or depend on it. So
  /// it gets a fresh worker, and so does the next finding.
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
    // If the fault is intermittent, a passing variant proves nothing.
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
