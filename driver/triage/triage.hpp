// Groups failing cases into findings, one for each fault.
#pragma once

#include <functional>
#include <vector>

#include "driver/triage/head_starts.hpp"
#include "harness/worker/worker.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz {

bool is_same_fault(const Finding& a, const Finding& b);

/// Whether both are refusals, or both are errors, with the same message.
bool is_same_complaint(const Failure& a, const Failure& b);

/// Shrinking a crash restarts the worker dozens of times. So a case that contains a known crash's smallest
/// case, and dies with the same message, counts as that crash. The 2nd, 3rd, 5th, 9th and so on are shrunk
/// anyway, in case they hide another fault.
bool is_known_crash(const Finding& known, const FailingCase& failing, const Contract& contract);

/// Whether a failure of the first kind can be the reason for one of the second.
bool may_explain(Fault earlier, Fault later);

class Triage {
 public:
  /// This is called for each new finding as soon as it is shrunk, so that it is saved whatever happens next.
  /// It may then have the finding diagnosed.
  using Keep = std::function<void(Finding&, const Diagnose&)>;

  Triage(
      Worker& worker, std::vector<Finding>& findings, Keep keep,
      Excuse excuse = [](const Case&, const Failure&) { return false; })
      : worker_(worker), findings_(findings), keep_(std::move(keep)), excuse_(std::move(excuse)) {}

  /// Adds a finding, or counts the case under an earlier one. Throws an Error for a hang that does not recur.
  /// If an error or an interrupt cuts the work short, the case is saved before that is rethrown.
  void add(FailingCase failing);

  /// `announce` is called before a case is shrunk.
  void announce_with(std::function<void(const FailingCase&)> announce) { announce_ = std::move(announce); }
  void skip_shrinking() { shrinks_ = false; }
  void use(HeadStarts& head_starts) { head_starts_ = &head_starts; }

  /// Whether failures have used up the budget, so that the run should end.
  bool exhausted() const;

  /// A resumed run restores the cost through these.
  int cost() const { return cost_; }
  void add_cost(int cost) { cost_ += cost; }

 private:
  Finding* duplicated_by(FailingCase& failing);
  Finding* explain_by_earlier(FailingCase& failing);
  Finding* first_where(const std::function<bool(const Finding&)>& matches);
  void charge(const Outcome& outcome);

  Worker& worker_;
  std::vector<Finding>& findings_;
  Keep keep_;
  Excuse excuse_;
  std::function<void(const FailingCase&)> announce_;
  HeadStarts* head_starts_ = nullptr;
  int cost_ = 0;
  bool shrinks_ = true;
};

}  // namespace attnfuzz
