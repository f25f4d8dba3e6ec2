// Turns failing cases into findings: one for each fault, shrunk, and rerun to see how reliably it shows.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/worker.hpp"
#include "problem/result.hpp"

namespace attnfuzz {

struct FailingCase {
  Case c;
  Failure failure;
  std::string property;
  std::int64_t index = -1;
};

class Triage {
 public:
  /// Called for each new finding as soon as it is shrunk, so that it can be saved whatever happens next.
  using Keep = std::function<void(Finding&)>;

  Triage(Worker& worker, std::vector<Finding>& findings, Keep keep)
      : worker_(worker), findings_(findings), keep_(std::move(keep)) {}

  /// Adds a finding, or counts the case with an earlier one. Throws an Error for a hang that does not recur.
  void add(FailingCase failing);

  /// Failures have cost so much that the run should end.
  bool exhausted() const;

 private:
  Finding* explain_by_earlier(FailingCase& failing);
  Finding shrunk_finding(const FailingCase& failing);
  void rerun(Finding& finding);
  void charge(const Outcome& outcome);

  Worker& worker_;
  std::vector<Finding>& findings_;
  Keep keep_;
  int cost_ = 0;
};

/// The features of a case that say something about a fault.
Features needs_of(const Case& c, const Contract& contract);

/// The property that a failure of a case drawn for `drawn_for` belongs to.
std::string property_failed(const Failure& failure, const Case& c, const std::string& drawn_for);

}  // namespace attnfuzz
