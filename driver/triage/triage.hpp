// Groups failing cases into findings, one for each fault.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "driver/triage/finding.hpp"
#include "harness/worker/worker.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz {

/// Whether two shrunk findings are one fault.
bool is_same_fault(const Finding& a, const Finding& b);

/// Whether both are refusals, or errors, in the same words.
bool is_same_complaint(const Failure& a, const Failure& b);

/// Whether a failure of the first kind can be the reason for one of the second.
bool may_explain(Fault earlier, Fault later);

class Triage {
 public:
  /// Called for each new finding as soon as it is shrunk, so that it can be saved whatever happens next.
  using Keep = std::function<void(Finding&)>;

  Triage(
      Worker& worker, std::vector<Finding>& findings, Keep keep,
      Excuse excuse = [](const Case&, const Failure&) { return false; })
      : worker_(worker), findings_(findings), keep_(std::move(keep)), excuse_(std::move(excuse)) {}

  /// Adds a finding, or counts the case with an earlier one. Throws an Error for a hang that does not recur.
  /// If an interrupt or other trouble cuts the work short, the case is kept before that is thrown on.
  void add(FailingCase failing);

  void skip_shrinking() { shrinks_ = false; }

  /// Failures have cost so much that the run should end.
  bool exhausted() const;

  /// For a run that goes on where another stopped.
  int cost() const { return cost_; }
  void add_cost(int cost) { cost_ += cost; }

 private:
  Finding* classify(FailingCase& failing, std::optional<Finding>& finding);
  Finding* explain_by_earlier(FailingCase& failing);
  Finding* same_as(const Finding& finding);
  Finding* same_complaint(const Failure& failure);
  void charge(const Outcome& outcome);

  Worker& worker_;
  std::vector<Finding>& findings_;
  Keep keep_;
  Excuse excuse_;
  int cost_ = 0;
  bool shrinks_ = true;
};

}  // namespace attnfuzz
