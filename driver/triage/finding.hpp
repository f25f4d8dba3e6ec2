// From one failing case to a finding: shrunk, and rerun to see how reliably it shows.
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
};

/// Whether a failure is a known one. The search for a smaller case must not slip from a new fault into those.
using Excuse = std::function<bool(const Case&, const Failure&)>;

/// While searching, a short wait is enough: the result is confirmed with the full one.
inline constexpr double kSearchPatience = 0.1;

Finding unshrunk(const FailingCase& failing, const Contract& contract);

/// If interrupted, returns the simplest case so far.
Finding shrunk_finding(Worker& worker, const FailingCase& failing, const Excuse& excuse);

/// Reruns the finding in fresh workers. If it does not show there, it owed something to what earlier calls
/// left in the process, or to chance, and is replaced by one that is shrunk in fresh workers, with the
/// earlier calls it needs. If this throws, the finding is as far as the search had come.
void confirm(Worker& worker, const FailingCase& failing, const Excuse& excuse, Finding& finding);

/// The machine may have been at fault.
bool is_unconfirmed_hang(const Finding& finding);

/// The property that a failure of a case drawn for `drawn_for` belongs to.
std::string property_failed(const Failure& failure, const Case& c, const std::string& drawn_for);

/// The line of the contract that puts the case outside it, or would if it were stricter, or nothing.
std::string contract_hint(const Finding& finding, const Contract& contract);

}  // namespace attnfuzz
