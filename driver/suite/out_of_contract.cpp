#include "driver/suite/out_of_contract.hpp"

#include <algorithm>

#include "harness/worker/profile.hpp"

namespace attnfuzz {

/// Only the first failure for each key of the contract is examined. If it ends the worker, repeating it would
/// cost a restart each time and only raise a count, so the key's cases are skipped after this many.
constexpr int kMostRestarts = 2;

std::optional<FailingCase> OutsideCases::run(const Case& c, const std::string& property, std::int64_t index) {
  const Contract& contract = worker_.subject().contract;
  // Failures are grouped by the contract's key, which is the first word of the violation.
  const std::string line = *violation(contract, c);
  const std::string key = line.substr(0, line.find(' '));
  const auto earlier = std::ranges::find(result_.outside_findings, key, &Finding::outside_line);
  if (earlier != result_.outside_findings.end() && Outcome{earlier->failure}.ends_worker() &&
      earlier->failing_cases >= kMostRestarts) {
    ++result_.outside;
    return std::nullopt;
  }

  const Outcome outcome = worker_.run(c);
  OutsideCounts& counts = result_.just_outside;
  ++(!outcome.failure ? counts.right : outcome.failed_with(Fault::refusal) ? counts.refused : counts.failed);
  if (!outcome.failure || outcome.failed_with(Fault::refusal) || excuse_(c, *outcome.failure))
    return std::nullopt;

  if (earlier != result_.outside_findings.end()) {
    ++earlier->failing_cases;
    return std::nullopt;
  }
  const ProfiledPhase phase(Activity::shrinking);
  const FailingCase failing{c, *outcome.failure, property, index};
  const auto explains = [&](const Finding& inside) { return is_known_crash(inside, failing, contract); };
  if (std::ranges::any_of(result_.findings, explains)) return std::nullopt;
  if (observer_.shrinking) observer_.shrinking(failing);
  worker_.stop();
  const Investigation investigation(worker_.subject(), worker_.settings(), failing, excuse_);
  Finding finding;
  investigation.confirm(finding);
  const bool inside = !violation(contract, finding.smallest);
  if (inside && finding.reproduced > 0)
    return FailingCase{finding.smallest, finding.failure, property, index};
  if (inside || is_unconfirmed_hang(finding)) return std::nullopt;
  finding.property = property;
  finding.outside_line = key;
  observer_.keep(finding, investigation.diagnosis());
  result_.outside_findings.push_back(std::move(finding));
  return std::nullopt;
}

}  // namespace attnfuzz
