#include "driver/triage/finding.hpp"

#include <fmt/core.h>

#include "driver/triage/fault_test.hpp"
#include "harness/worker/interrupt.hpp"
#include "harness/worker/spare_workers.hpp"
#include "properties/case_source.hpp"
#include "properties/shrink.hpp"
#include "support/stopwatch.hpp"

#include <algorithm>

namespace attnfuzz {
namespace {

constexpr int kReruns = 3;

enum class Workers { reused, fresh };

/// While this lives, the worker judges no results if the fault is one that ends a call without any.
class Unjudged {
 public:
  Unjudged(Worker& worker, Fault fault) : worker_(worker) {
    worker.set_judging(!EnumSet{Fault::refusal, Fault::error, Fault::crash, Fault::hang}.has(fault));
  }
  Unjudged(const Unjudged&) = delete;
  Unjudged& operator=(const Unjudged&) = delete;
  ~Unjudged() { worker_.set_judging(true); }

 private:
  Worker& worker_;
};

/// If a fault shows only with lucky values, the shrinker keeps features merely because removing them changes
/// the values. This returns a failing case without such a feature, which it looks for with other values.
std::optional<FailingCase> without_lucky_feature(Worker& worker, const Finding& finding,
                                                 const Excuse& excuse) {
  if (finding.needs.empty() || !finding.shrink_finished || !is_numerical(finding.failure.fault))
    return std::nullopt;
  const FaultTest test(worker, finding);
  if (!test.depends_on_luck()) return std::nullopt;
  for (const Feature feature : finding.needs.members()) {
    const Case without = without_feature(finding.smallest, feature, worker.subject().contract);
    if (!is_valid(without) || features_used(without).has(feature)) continue;
    // Removing a feature such as the scale may also change which kind of values reveals the fault.
    std::vector<Case> variants = revealing_values_for(without, finding.failure.call);
    variants.push_back(without);
    double spent = 0;
    for (const Case& variant : variants) {
      const auto care = &variant == &variants.back() ? FaultTest::Care::thorough : FaultTest::Care::quick;
      if (spent > 1) break;
      const auto [answer, c] = test.ask(worker, variant, care, spent);
      const Outcome outcome = answer == FaultTest::Answer::fails ? worker.run(c, kSearchPatience) : Outcome{};
      if (outcome.failure && !excuse(c, *outcome.failure))
        return FailingCase{c, *outcome.failure, finding.property, finding.case_index};
    }
  }
  return std::nullopt;
}

Finding shrunk_in(Workers workers, Worker& worker, const FailingCase& failing, const Excuse& excuse) {
  const Subject& subject = worker.subject();
  const Stopwatch watch;
  const Unjudged unjudged(worker, failing.failure.fault);
  // A fresh worker's outcome does not depend on what ran before, so slow cases may run ahead in parallel.
  SpareWorkers spares(subject, worker.settings());
  std::vector<Case> ahead;
  std::vector<Outcome> outcomes_ahead;
  // After each crash, the next case gets a fresh worker in any case.
  const bool starts_afresh = workers == Workers::fresh || failing.failure.fault == Fault::crash;
  const LookAhead look_ahead = [&](const Case& c, const auto& upcoming) {
    if (!starts_afresh || !spares.are_worthwhile() || std::ranges::count(ahead, c) > 0) return;
    ahead = upcoming(spares.size() - 1);
    ahead.push_back(c);
    outcomes_ahead = spares.run_fresh(ahead, kSearchPatience);
  };
  const auto run = [&](const Case& c) {
    const auto known = std::ranges::find(ahead, c);
    if (known == ahead.end() && workers == Workers::fresh) worker.stop();
    const Outcome outcome =
        known != ahead.end() ? outcomes_ahead[known - ahead.begin()] : worker.run(c, kSearchPatience);
    return outcome.failure && excuse(c, *outcome.failure) ? Outcome{} : outcome;
  };
  // Creating a GPU context takes as long as a few hundred small cases.
  const int start_effort = subject.device == DeviceKind::cuda ? 50 : 5;
  ShrinkCosts costs{workers == Workers::fresh ? start_effort : 0, scale_for(worker).speed};
  // A fresh worker has to compile again, so this allows about 40 runs.
  if (starts_afresh && subject.contract->compiles_for_shapes()) costs.per_run = 130;
  // A crash outside the contract does not fail the run, so it is worth only a few new contexts.
  if (subject.device == DeviceKind::cuda && violation(subject.contract, failing.c)) costs.per_crash = 1500;
  const Shrunk shrunk = shrink(failing.c, failing.failure, subject.contract, run, costs, look_ahead);
  Finding finding =
      unshrunk({shrunk.smallest, shrunk.failure, failing.property, failing.index}, subject.contract);
  finding.requests_before = unshrunk(failing, subject.contract).requests_before;
  finding.shrink_runs = shrunk.runs;
  finding.shrink_seconds = watch.seconds();
  finding.shrink_finished = shrunk.finished;
  return finding;
}

void rerun(Worker& worker, Finding& finding) {
  const std::vector<Case> cases(finding.failure.fault == Fault::hang ? 1 : kReruns, finding.smallest);
  SpareWorkers spares(worker.subject(), worker.settings());
  const std::vector<Outcome> together =
      spares.are_worthwhile() ? spares.run_fresh(cases, 1) : std::vector<Outcome>{};
  for (std::size_t n = 0; n < cases.size(); ++n) {
    worker.stop();
    const Outcome outcome = together.empty() ? worker.run(cases[n]) : together[n];
    ++finding.reruns;
    if (outcome.shows(finding.failure.fault) && finding.reproduced++ == 0) finding.failure = *outcome.failure;
  }
}

bool fails_after(Worker& worker, std::span<const Case> earlier, const FailingCase& failing) {
  worker.stop();
  for (const Case& c : earlier) worker.run(c, kSearchPatience);
  return worker.run(failing.c, kSearchPatience).shows(failing.failure.fault);
}

/// Bisects the worker's history for the earlier cases that the failure needs, and puts their calls first.
std::optional<FailingCase> with_earlier_calls(Worker& worker, const FailingCase& failing) {
  const std::vector<Case> history = joined({&failing.c, 1}) ? failing.history() : std::vector<Case>{};
  std::span<const Case> needed = history;
  if (needed.empty() || !fails_after(worker, needed, failing)) return std::nullopt;
  while (needed.size() > 1) {
    const std::size_t half = needed.size() / 2;
    if (fails_after(worker, needed.subspan(half), failing)) {
      needed = needed.subspan(half);
    } else if (fails_after(worker, needed.first(half), failing)) {
      needed = needed.first(half);
    } else {
      break;
    }
  }
  std::vector<Case> cases(needed.begin(), needed.end());
  cases.push_back(failing.c);
  FailingCase whole{*joined(cases), failing.failure, failing.property, failing.index};
  if (!is_valid(whole.c) || !fails_after(worker, {}, whole)) return std::nullopt;
  return whole;
}

void search_afresh(Worker& worker, const FailingCase& failing, const Excuse& excuse, Finding& finding) {
  const bool shrunk = finding.smallest != failing.c;
  if (shrunk) {
    finding = unshrunk(failing, worker.subject().contract);
    rerun(worker, finding);
  }
  // An intermittent fault would mislead a second search, and a hang would make it too slow.
  if ((finding.reproduced > 0 && finding.reproduced < finding.reruns) || failing.failure.fault == Fault::hang)
    return;
  const std::optional<FailingCase> whole =
      finding.reproduced > 0 ? failing : with_earlier_calls(worker, failing);
  if (!whole) return;
  finding = shrunk_in(Workers::fresh, worker, *whole, excuse);
  rerun(worker, finding);
}

/// The property under which a failure is reported, which may differ from the one that generated the case.
std::string property_failed(const Failure& failure, const Case& c, const std::string& drawn_for) {
  if (failure.fault == Fault::changed_input || failure.fault == Fault::stray_write) return kMemoryProperty;
  const bool plain = sizes_of(c).size() == 1 && !features_used(c).has(Feature::graph);
  return plain ? main_property(c.operation()).name : drawn_for;
}

}  // namespace

Finding unshrunk(const FailingCase& failing, const Contract& contract) {
  return {.property = property_failed(failing.failure, failing.c, failing.property),
          .failure = failing.failure,
          .smallest = failing.c,
          .needs = needs_of(failing.c, contract),
          .case_index = failing.index,
          .requests_before = std::ranges::max(sizes_of(failing.c), {}, &CallSizes::items).items,
          .shrink_finished = false};
}

Finding shrunk_finding(Worker& worker, const FailingCase& failing, const Excuse& excuse) {
  Finding finding = shrunk_in(Workers::reused, worker, failing, excuse);
  try {
    while (const auto simpler = without_lucky_feature(worker, finding, excuse)) {
      Finding next = shrunk_in(Workers::reused, worker, *simpler, excuse);
      if (next.needs.members().size() >= finding.needs.members().size()) break;
      next.requests_before = finding.requests_before;
      next.shrink_runs += finding.shrink_runs;
      next.shrink_seconds += finding.shrink_seconds;
      finding = std::move(next);
    }
  } catch (const Interrupted&) {
    finding.shrink_finished = false;
  }
  return finding;
}

void confirm(Worker& worker, const FailingCase& failing, const Excuse& excuse, Finding& finding) {
  rerun(worker, finding);
  if (finding.reproduced == 0) search_afresh(worker, failing, excuse, finding);
  finding.contract_hint = contract_hint(finding, worker.subject().contract);
}

bool is_unconfirmed_hang(const Finding& finding) {
  return finding.failure.fault == Fault::hang && finding.reproduced == 0;
}

std::string contract_hint(const Finding& finding, const Contract& contract) {
  if (const auto line = violation(contract, finding.smallest))
    return "the case is outside the contract: " + *line;
  const Features expected =
      finding.needs & (contract.operation().expected - Features{Feature::several_requests});
  if (finding.failure.fault == Fault::refusal && !expected.empty())
    return fmt::format("if this is not meant to work, list it under \"without\": {}", expected.text());
  const char* claim = claim_behind(finding.smallest);
  return claim != nullptr ? fmt::format("the case arises only because \"{}\" is true", claim) : "";
}

}  // namespace attnfuzz
