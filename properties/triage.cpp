#include "properties/triage.hpp"

#include <fmt/core.h>

#include "harness/interrupt.hpp"
#include "problem/error.hpp"
#include "problem/features_used.hpp"
#include "problem/shapes.hpp"
#include "problem/stopwatch.hpp"
#include "properties/edits.hpp"
#include "properties/property.hpp"
#include "properties/shrink.hpp"

namespace attnfuzz {
namespace {

// What failures may cost in all. Wrong values are cheap, so a frequent fault does not end the search for
// others.
constexpr int kBudget = 240;
constexpr int kShrinkCost = 12;
constexpr int kHangCost = 60;
constexpr int kCrashCost = 1;

constexpr int kReruns = 3;

/// While searching, a short wait is enough: the result is confirmed with the full one.
constexpr double kSearchPatience = 0.1;

bool same_symptom(Fault a, Fault b) {
  const auto wrong = [](Fault fault) { return fault == Fault::wrong_output || fault == Fault::wrong_lse; };
  return a == b || (wrong(a) && wrong(b));
}

/// Says which line of the contract would exclude the case, where that is a line that subjects often lack.
std::string contract_hint(const Finding& finding, const Contract& contract) {
  if (const auto line = breach(contract, finding.smallest))
    return "the case is outside the contract: " + *line;
  const Features expected = finding.needs & (kExpectedFeatures - Features{Feature::several_requests});
  if (finding.failure.fault == Fault::refusal && !expected.empty()) {
    return fmt::format("if this is not meant to work, list it under \"without\": {}", expected.text());
  }
  for (const Call& call : finding.smallest.calls) {
    const auto& paging = call.placement.paging;
    if (call.placement.unused != Filler::loud)
      return "the case arises only because \"any_unused_memory\" is true";
    if (paging && paging->padding != TablePadding::spare_page)
      return "the case arises only because \"any_table_padding\" is true";
    if (call.options.scale.value_or(1) <= 0)
      return "the case arises only because \"nonpositive_scale\" is true";
  }
  return "";
}

}  // namespace

Features needs_of(const Case& c, const Contract& contract) {
  Features given = contract.always | Features{Feature::packed, Feature::planner};
  if (!contract.has(Feature::packed)) given.set(Feature::paged);
  return features_used(c) - given;
}

std::string property_failed(const Failure& failure, const Case& c, const std::string& drawn_for) {
  if (failure.fault == Fault::changed_input || failure.fault == Fault::stray_write) return kMemoryProperty;
  const bool plain = c.calls.size() == 1 && c.calls.front().placement.launch != Launch::graph;
  return plain ? all_properties().front()->name : drawn_for;
}

bool Triage::exhausted() const { return cost_ >= kBudget; }

void Triage::charge(const Outcome& outcome) {
  cost_ += outcome.failed_with(Fault::hang) ? kHangCost : outcome.failed_with(Fault::crash) ? kCrashCost : 0;
}

/// An earlier finding explains a case that has all it needs, and passes without any one of those features. If
/// the case still fails without one, it shows another fault, and is left without that feature.
Finding* Triage::explain_by_earlier(FailingCase& failing) {
  const Contract& contract = worker_.subject().contract;
  for (Finding& finding : findings_) {
    if (finding.needs.empty() || !needs_of(failing.c, contract).has_all(finding.needs)) continue;
    bool tried = false;
    bool explained = true;
    for (const Feature feature : finding.needs.members()) {
      Case without = failing.c;
      remove_feature(without, feature);
      if (!is_valid(without) || breach(contract, without) || features_used(without).has(feature)) continue;
      tried = true;
      const Outcome outcome = worker_.run(without, kSearchPatience);
      // A short wait proves no hang.
      if (!outcome.failure || outcome.failed_with(Fault::hang)) continue;
      charge(outcome);
      failing.c = std::move(without);
      failing.failure = *outcome.failure;
      explained = false;
      break;
    }
    if (tried && explained) return &finding;
  }
  return nullptr;
}

Finding Triage::shrunk_finding(const FailingCase& failing) {
  const Contract& contract = worker_.subject().contract;
  const Stopwatch watch;
  Shrunk shrunk = shrink(failing.c, failing.failure, contract,
                         [&](const Case& c) { return worker_.run(c, kSearchPatience); });
  cost_ += kShrinkCost;
  return {.property = property_failed(shrunk.failure, shrunk.smallest, failing.property),
          .failure = shrunk.failure,
          .smallest = shrunk.smallest,
          .needs = needs_of(shrunk.smallest, contract),
          .case_index = failing.index,
          .requests_before =
              failing.c.split ? std::ssize(failing.c.split->requests) : extents_of(failing.c.calls).batch,
          .shrink_runs = shrunk.runs,
          .shrink_seconds = watch.seconds(),
          .shrink_finished = shrunk.finished};
}

void Triage::rerun(Finding& finding) {
  finding.reruns = finding.reproduced = 0;
  for (int left = finding.failure.fault == Fault::hang ? 1 : kReruns; left > 0; --left) {
    worker_.stop();
    const Outcome outcome = worker_.run(finding.smallest);
    ++finding.reruns;
    if (!outcome.failed_with(finding.failure.fault)) continue;
    if (finding.reproduced++ == 0) finding.failure = *outcome.failure;
  }
}

void Triage::add(FailingCase failing) {
  const Contract& contract = worker_.subject().contract;
  charge({failing.failure});
  if (Finding* earlier = explain_by_earlier(failing)) {
    ++earlier->failing_cases;
    return;
  }
  Finding finding = shrunk_finding(failing);
  for (Finding& earlier : findings_) {
    if (earlier.needs != finding.needs || !same_symptom(earlier.failure.fault, finding.failure.fault))
      continue;
    ++earlier.failing_cases;
    return;
  }
  try {
    rerun(finding);
    if (finding.reproduced == 0 && finding.smallest != failing.c) {
      // The search was misled by chance, or by what earlier cases left behind.
      finding.smallest = failing.c;
      finding.failure = failing.failure;
      finding.property = property_failed(failing.failure, failing.c, failing.property);
      finding.needs = needs_of(failing.c, contract);
      finding.shrink_finished = false;
      rerun(finding);
    }
  } catch (
      const Interrupted&) {  // NOLINT(bugprone-empty-catch): the finding is kept, and the caller stops next.
  }
  finding.contract_hint = contract_hint(finding, contract);
  keep_(finding);
  if (finding.failure.fault == Fault::hang && finding.reruns > 0 && finding.reproduced == 0) {
    throw Error(
        fmt::format("a case gave {} once, but not again, so the machine may be at fault. To try it: {}",
                    finding.failure.detail, finding.replay));
  }
  findings_.push_back(std::move(finding));
}

}  // namespace attnfuzz
