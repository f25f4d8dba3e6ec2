// Runs cases on a subject in this process, which dies if the subject crashes. Worker runs them in another.
#pragma once

#include "harness/session.hpp"
#include "problem/contract.hpp"

namespace attnfuzz {

/// The operations for which the subject has a function, without those that extend another. A usable subject
/// has exactly one.
std::vector<const OperationInfo*> operations_of(const AttnfuzzSubject& subject);
/// Returns the subject's own contract or, if it has none, one that only names its operation.
std::string contract_text_of(const AttnfuzzSubject& subject);

class Runner {
 public:
  Runner(LoadedSubject subject, Contract contract, Device& device, oracle::Method method);

  /// The case must be valid. After an outcome with Fault::crash, the device is unusable.
  Outcome run(const Case& c, const OnSubjectEntry& on_entry = [](int) {}, Observer* observer = nullptr);
  /// Finds the cause of the failing call among those that observers have kept.
  Explanation explain(const Observations& observations) const;

  void set_method(const oracle::Method& method) { method_ = method; }

  const CaseCost& last_cost() const { return cost_; }

 private:
  CaseCost cost_;
  LoadedSubject subject_;
  Contract contract_;
  Arena arena_;
  oracle::Method method_;
};

/// Lays out each call of the case on the CPU and shows it to `visit`. Nothing is judged. If there is a
/// subject, it is then called as usual.
Outcome rehearse(const Case& c, const Contract& contract,
                 const std::function<void(const GuardedTensors&)>& visit,
                 const AttnfuzzSubject* subject = nullptr);

}  // namespace attnfuzz
