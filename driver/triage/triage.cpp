#include "driver/triage/triage.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "driver/triage/diagnose.hpp"
#include "harness/worker/profile.hpp"
#include "properties/operations.hpp"
#include "report/text.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

// The run ends when its failures have cost kBudget in total. A duplicate wrong value costs nothing, so a
// frequent fault does not end the search for others.
constexpr int kBudget = 240;
constexpr int kShrinkCost = 12;
constexpr int kHangCost = 60;
constexpr int kCrashCost = 1;

bool is_complaint(Fault fault) { return fault == Fault::refusal || fault == Fault::error; }

/// Whether `large` has at least the heads, requests and lengths of `small`.
bool is_at_least(const CallSizes& large, const CallSizes& small) {
  const auto covers = [&](const CallSizes::Lengths& needed) {
    return std::ranges::any_of(large.lengths, [&](const CallSizes::Lengths& own) {
      return own.q >= needed.q && own.kv >= needed.kv;
    });
  };
  const auto heads = [](const CallSizes& sizes) {
    return sizes.quantities.contains(Quantity::q_heads) ? sizes.quantities.at(Quantity::q_heads) : 0;
  };
  return large.requests >= small.requests && heads(large) >= heads(small) &&
         std::ranges::all_of(small.lengths, covers);
}

}  // namespace

bool is_same_fault(const Finding& a, const Finding& b) {
  // The same fault can show in the output in some cases, and only in the log-sum-exp in others.
  const Features lse{Feature::lse};
  const bool same_needs = a.needs == b.needs || (a.needs - lse == b.needs - lse && !(b.needs - lse).empty());
  return same_needs && same_symptom(a.failure.fault, b.failure.fault);
}

bool is_known_crash(const Finding& known, const FailingCase& failing, const Contract& contract) {
  if (known.failure.fault != Fault::crash || failing.failure.fault != Fault::crash ||
      known.smallest.empty() || std::has_single_bit(static_cast<std::uint64_t>(known.failing_cases)))
    return false;
  return report::first_line(known.failure.detail) == report::first_line(failing.failure.detail) &&
         needs_of(failing.c, contract).has_all(known.needs) &&
         is_at_least(sizes_of(failing.c).at(failing.failure.call),
                     sizes_of(known.smallest).at(known.failure.call));
}

bool is_same_complaint(const Failure& a, const Failure& b) {
  return is_complaint(a.fault) && a.fault == b.fault && a.detail == b.detail;
}

/// A stray access can crash one case and corrupt another. A refusal or error explains only its own kind.
bool may_explain(Fault earlier, Fault later) {
  return earlier == later || (!is_complaint(earlier) && !is_complaint(later));
}

bool Triage::exhausted() const { return cost_ >= kBudget; }

void Triage::charge(const Outcome& outcome) {
  cost_ += outcome.failed_with(Fault::hang) ? kHangCost : outcome.ends_worker() ? kCrashCost : 0;
}

/// A case is a duplicate of an earlier finding if it uses all of that finding's features, and removing any
/// one makes it pass. If it still fails without one, it shows another fault, and that feature stays removed.
Finding* Triage::explain_by_earlier(FailingCase& failing) {
  const Contract& contract = worker_.subject().contract;
  for (Finding& finding : findings_) {
    if (!may_explain(finding.failure.fault, failing.failure.fault)) continue;
    if (finding.needs.empty() || !needs_of(failing.c, contract).has_all(finding.needs)) continue;
    bool tried = false;
    bool explained = true;
    for (const Feature feature : finding.needs.members()) {
      Case without = without_feature(failing.c, feature, contract);
      if (!is_valid(without) || violation(contract, without) || features_used(without).has(feature)) continue;
      tried = true;
      const Outcome outcome = worker_.run(without, kSearchPatience);
      // The timeout is shortened here, so a hang does not count as a failure.
      if (!outcome.failure || outcome.failed_with(Fault::hang) || excuse_(without, *outcome.failure))
        continue;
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

Finding* Triage::first_where(const std::function<bool(const Finding&)>& matches) {
  const auto found = std::ranges::find_if(findings_, matches);
  return found == findings_.end() ? nullptr : &*found;
}

/// Returns the earlier finding that accounts for the case, if that can be told without shrinking it.
Finding* Triage::duplicated_by(FailingCase& failing) {
  // Match by message first, or a subject that refuses a dtype would spend the budget on identical shrinks.
  if (Finding* earlier =
          first_where([&](const Finding& one) { return is_same_complaint(one.failure, failing.failure); }))
    return earlier;
  if (Finding* earlier = explain_by_earlier(failing)) return earlier;
  return first_where(
      [&](const Finding& one) { return is_known_crash(one, failing, worker_.subject().contract); });
}

void Triage::add(FailingCase failing) {
  const ProfiledPhase phase(Activity::shrinking);
  const Contract& contract = worker_.subject().contract;
  worker_.set_hurried(failing.is_large);
  charge({failing.failure});
  std::unique_ptr<Investigation> investigation =
      head_starts_ != nullptr ? head_starts_->take(failing) : nullptr;
  std::optional<Finding> finding;
  const auto same_fault = [&](const Finding& earlier) { return is_same_fault(earlier, *finding); };
  const Diagnose diagnose_here = [&](Finding& kept) { return diagnose(worker_, kept); };
  try {
    Finding* earlier = duplicated_by(failing);
    if (earlier == nullptr) {
      if (announce_) announce_(failing);
      if (!investigation || investigation->failing().c != failing.c)
        investigation =
            std::make_unique<Investigation>(worker_.subject(), worker_.settings(), failing, excuse_);
      finding = shrinks_ ? investigation->shrunk() : unshrunk(failing, contract);
      cost_ += kShrinkCost;
      earlier = first_where(same_fault);
    }
    if (earlier == nullptr) {
      shrinks_ ? investigation->confirm(*finding) : confirm(worker_, failing, excuse_, *finding);
      earlier = first_where(same_fault);
    }
    if (earlier != nullptr) {
      ++earlier->failing_cases;
      return;
    }
  } catch (...) {
    // Save the original case, because an unconfirmed smaller one may fail only after earlier calls.
    if (!finding || finding->reproduced == 0) finding = unshrunk(failing, contract);
    keep_(*finding, diagnose_here);
    if (!is_unconfirmed_hang(*finding)) findings_.push_back(*std::move(finding));
    throw;
  }
  keep_(*finding, shrinks_ ? investigation->diagnosis() : diagnose_here);
  if (is_unconfirmed_hang(*finding)) {
    throw Error(
        fmt::format("a case gave {} once, but not again, so the machine may be at fault. To try it: {}",
                    finding->failure.detail, finding->replay));
  }
  findings_.push_back(*std::move(finding));
}

}  // namespace attnfuzz
