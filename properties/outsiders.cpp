#include "properties/outsiders.hpp"

namespace attnfuzz {

std::optional<FailingCase> OutsideCases::add(const Case& c, const Outcome& outcome,
                                             const std::string& property, std::int64_t index) {
  OutsideCounts& counts = result_.just_outside;
  ++(!outcome.failure ? counts.right : outcome.failed_with(Fault::refusal) ? counts.refused : counts.failed);
  if (!outcome.failure || outcome.failed_with(Fault::refusal) || excuse_(c, *outcome.failure))
    return std::nullopt;

  const Contract& contract = worker_.subject().contract;
  // The line's name, without the tensor or the figure that follows it.
  const std::string line = *breach(contract, c);
  const std::string key = line.substr(0, line.find(' '));
  if (const auto earlier = finding_of_line_.find(key); earlier != finding_of_line_.end()) {
    ++result_.outside_findings[earlier->second].failing_cases;
    return std::nullopt;
  }
  const FailingCase failing{c, *outcome.failure, property, index};
  Finding finding = shrunk_finding(worker_, failing, excuse_);
  if (!breach(contract, finding.smallest))
    return FailingCase{finding.smallest, finding.failure, property, index};
  confirm(worker_, failing, excuse_, finding);
  if (is_unconfirmed_hang(finding)) return std::nullopt;
  finding.property = property;
  keep_(finding);
  finding_of_line_[key] = result_.outside_findings.size();
  result_.outside_findings.push_back(std::move(finding));
  return std::nullopt;
}

}  // namespace attnfuzz
