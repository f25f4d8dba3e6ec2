// Turns a failing case into a finding: it shrinks the case, and reruns it to see how reliably it fails.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/worker/worker.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz {

struct FailingCase {
  Case c;
  Failure failure;
  std::string property;
  std::int64_t index = -1;
  /// The cases that its worker had run before it, oldest first.
  std::function<std::vector<Case>()> history = [] { return std::vector<Case>{}; };
  bool is_large = false;  ///< As in DrawnCase.
};

/// Returns whether a failure is a known one. Shrinking must not turn a new fault into a known one.
using Excuse = std::function<bool(const Case&, const Failure&)>;

/// Shrinking uses this fraction of the hang timeout. The result is confirmed with the full timeout.
inline constexpr double kSearchPatience = 0.1;

Finding unshrunk(const FailingCase& failing, const Contract& contract);

/// If interrupted, returns the simplest case so far.
Finding shrunk_finding(Worker& worker, const FailingCase& failing, const Excuse& excuse);

/// Reruns the finding in fresh workers. If it does not reproduce, it depended on earlier calls or on chance.
/// It is then shrunk again in fresh workers, together with the earlier calls that it needs. If this throws,
/// the finding holds the progress so far.
void confirm(Worker& worker, const FailingCase& failing, const Excuse& excuse, Finding& finding);

/// A hang that did not recur may have been caused by the machine.
bool is_unconfirmed_hang(const Finding& finding);

/// Returns a hint about the line of the contract that excludes the case or could exclude it, if there is one.
std::string contract_hint(const Finding& finding, const Contract& contract);

}  // namespace attnfuzz
