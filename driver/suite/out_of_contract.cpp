#include "driver/suite/out_of_contract.hpp"

#include "harness/worker/profile.hpp"

namespace attnfuzz {

std::optional<FailingCase> OutsideCases::run(const Case& c, const std::string& property, std::int64_t index) {
  const Outcome outcome = worker_.run(c);
  OutsideCounts& counts = result_.just_outside;
  ++(!outcome.failure ? counts.right : outcome.failed_with(Fault::refusal) ? counts.refused : counts.failed);
  if (!outcome.failure || outcome.failed_with(Fault::refusal) || excuse_(c, *outcome.failure))
    return std::nullopt;

  const Contract& contract = worker_.subject().contract;
  // Failures are grouped by the contract's key, which is the first word of the violation.
  const std::string line = *violation(contract, c);
  const std::string key = line.substr(0, line.find(' '));
  for (Finding& earlier : result_.outside_findings) {
    if (earlier.outside_line != key) continue;
    ++earlier.failing_cases;
    return std::nullopt;
  }
  const ProfiledPhase phase(Activity::shrinking);
  const FailingCase failing{c, *outcome.failure, property, index};
  if (observer_.shrinking) observer_.shrinking(failing);
  Finding finding = shrunk_finding(worker_, failing, excuse_);
  confirm(worker_, failing, excuse_, finding);
  const bool inside = !violation(contract, finding.smallest);
  if (inside && finding.reproduced > 0)
    return FailingCase{finding.smallest, finding.failure, property, index};
  if (inside || is_unconfirmed_hang(finding)) return std::nullopt;
  finding.property = property;
  finding.outside_line = key;
  observer_.keep(finding);
  result_.outside_findings.push_back(std::move(finding));
  return std::nullopt;
}

}  // namespace attnfuzz
