#include "driver/triage/diagnose.hpp"

#include <algorithm>

#include "driver/triage/boundary.hpp"
#include "harness/worker/interrupt.hpp"
#include "harness/worker/spare_workers.hpp"
#include "properties/operations.hpp"
#include "support/error.hpp"
#include "support/stable_sort.hpp"

namespace attnfuzz {
namespace {

constexpr int kTriesToFail = 3;
constexpr std::size_t kMostRefutingTries = 16;

bool is_wrong_value(const std::optional<Failure>& failure) { return failure && is_numerical(failure->fault); }

class Diagnosis {
 public:
  Diagnosis(Worker& worker, Finding& finding)
      : worker_(worker),
        finding_(finding),
        case_(finding.smallest),
        index_(finding.failure.call),
        contract_(worker.subject().contract) {}

  void run() {
    isolate();
    const FaultTest test(worker_, finding_);
    // If the fault is intermittent, a passing variant proves nothing.
    const bool is_reliable = finding_.reproduced == finding_.reruns;
    if (is_reliable && !is_isolated()) find_boundaries(test);
    isolate();
    if (is_wrong_value(finding_.failure)) explain(test);
    if (is_reliable) {
      find_needs(test);
      try_alone(test);
    }
    isolate();
  }

 private:
  void find_boundaries(const FaultTest& test) {
    const std::vector<Dimension> dimensions = dimensions_for(case_, index_, contract_);
    std::vector<std::optional<FoundBoundary>> found(dimensions.size());
    const auto search = [&](Worker& worker, std::size_t n) {
      found[n] = find_boundary(worker, test, dimensions[n]);
    };
    if (SpareWorkers spares(worker_.subject(), worker_.settings()); spares.are_worthwhile()) {
      spares.for_each(dimensions.size(), search);
    } else {
      for (std::size_t n = 0; n < dimensions.size(); ++n) search(worker_, n);
    }
    for (std::size_t n = 0; n < dimensions.size(); ++n) {
      if (!found[n]) continue;
      finding_.boundaries.push_back(found[n]->boundary);
      // A fault that recurs with a tile's period may miss all the longer cases that are tried anyway.
      if (found[n]->larger_failing && is_length(dimensions[n]) && !found[n]->boundary.passes.empty())
        longer_failing_.push_back({Purpose::alike, *found[n]->larger_failing});
    }
  }

  static bool is_length(const Dimension& dimension) { return dimension.name.ends_with("_len"); }

  /// Drops from `further` the cases that kill the worker. Returns nothing if the case no longer fails.
  std::optional<Explanation> explanation_with(std::vector<FurtherCase>& further) {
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
      if (fatal == further.end()) return worker_.explain();
      // The worker died and lost its observations. Start again without the remaining cases of that purpose,
      // which would probably kill it too.
      const auto has_other_purpose = [&](const FurtherCase& one) { return one.purpose != fatal->purpose; };
      further.erase(fatal, std::find_if(fatal, further.end(), has_other_purpose));
    }
    return std::nullopt;
  }

  void explain(const FaultTest& test) {
    std::vector<FurtherCase> further =
        further_cases_for(case_, index_, contract_, [&](const Case& c) { return test.can_run(worker_, c); });
    if (!further.empty()) further.insert(further.begin(), longer_failing_.begin(), longer_failing_.end());
    std::optional<Explanation> found = explanation_with(further);
    // There is nothing to explain if the only fault is an unwritten element with an infinite bound.
    if (!found || found->where.empty()) return;
    finding_.explanation = std::move(found);
    if (finding_.explanation->is_refuted) find_refuting_case(test, further);
  }

  bool refutes(const FaultTest& test, const Case& c) {
    std::vector<FurtherCase> one{{Purpose::alike, c}};
    const std::optional<Explanation> found = test.can_run(worker_, c) ? explanation_with(one) : std::nullopt;
    return found && found->is_refuted;
  }

  /// Takes the cheapest further case that contradicts the cause by itself, and bisects its lengths.
  void find_refuting_case(const FaultTest& test, std::vector<FurtherCase> further) {
    std::erase_if(further, [](const FurtherCase& one) { return one.purpose == Purpose::contrast; });
    stable_sort_by(further, [](const FurtherCase& one) { return std::pair(one.purpose, work_of(one.c)); });
    further.resize(std::min(further.size(), kMostRefutingTries));
    const auto first =
        std::ranges::find_if(further, [&](const FurtherCase& one) { return refutes(test, one.c); });
    if (first == further.end()) return;
    Case smallest = first->c;
    for (const Dimension& own : dimensions_for(case_, index_, contract_)) {
      const std::vector<Dimension> all = dimensions_for(smallest, index_, contract_);
      const auto longer = std::ranges::find(all, own.name, &Dimension::name);
      if (!is_length(own) || longer == all.end()) continue;
      for (std::int64_t low = own.value - 1, high = longer->value; high - low > 1;) {
        const std::int64_t middle = low + (high - low) / 2;
        const Case shorter = longer->at(middle);
        const bool still_refutes = refutes(test, shorter);
        (still_refutes ? high : low) = middle;
        if (still_refutes) smallest = shorter;
      }
    }
    finding_.refuting = std::move(smallest);
  }

  void find_needs(const FaultTest& test) {
    for (const Feature feature : finding_.needs.members()) {
      const Case without = without_feature(case_, feature, contract_);
      if (!test.can_run(worker_, without) || features_used(without).has(feature)) continue;
      double spent = 0;
      const FaultTest::Answer answer = test.ask(worker_, without, FaultTest::Care::thorough, spent).first;
      finding_.passes_without.set(feature, answer == FaultTest::Answer::passes);
      finding_.fails_without.set(feature, answer == FaultTest::Answer::fails);
    }
  }

  /// Runs the failing call alone, to tell stale state (such as an old scale) from an option that is ignored.
  void try_alone(const FaultTest& test) {
    if (index_ == 0 || !finding_.explanation) return;
    const Case alone = call_alone(case_, index_);
    if (!test.can_run(worker_, alone)) return;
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
  bool is_isolated() const { return sizes_of(case_).size() > 1 || violation(contract_, case_); }
  void isolate() {
    if (is_isolated()) worker_.stop();
  }

  Worker& worker_;
  Finding& finding_;
  const Case& case_;
  int index_;
  const Contract& contract_;
  std::vector<FurtherCase> longer_failing_;
};

}  // namespace

std::optional<std::string> diagnose(Worker& worker, Finding& finding) {
  if (finding.smallest.empty() || finding.failure.fault == Fault::hang) return std::nullopt;
  try {
    Diagnosis(worker, finding).run();
  } catch (const Interrupted&) {
    return "the search for a cause was interrupted";
  } catch (const Error& error) {
    return std::string("the search for a cause ended early: ") + error.what();
  }
  return std::nullopt;
}

}  // namespace attnfuzz
