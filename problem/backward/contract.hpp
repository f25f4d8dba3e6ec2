// What a backward pass promises to handle: a forward contract, and what its key "backward" adds.
#pragma once

#include "problem/attention/contract.hpp"
#include "problem/backward/case.hpp"

namespace attnfuzz::backward {

struct Contract : attention::Contract {
  Contract() { features = (features - kOnlyForward) | Features{Feature::backward}; }

  /// The subject has a forward pass too, which is checked first.
  bool with_forward = false;

  bool operator==(const Contract&) const = default;
};

struct Operation {
  using Case = backward::Case;
  using Contract = backward::Contract;
  static constexpr OperationInfo kInfo{.subject = "a backward pass",
                                       .case_key = "backward",
                                       .marker = Feature::backward,
                                       .features = kAttentionFeatures | kOnlyInBackward,
                                       .expected = attention::kExpectedFeatures,
                                       .fuzz_target = "backward",
                                       .base_key = attention::Operation::kInfo.case_key};
};

/// The contract of the forward calls, with the share of max_work that they may have.
attention::Contract forward_of(const Contract& contract);
/// Replaces that part of the contract, except for max_work.
void set_forward(Contract& contract, const attention::Contract& forward);

// problem/contract.hpp describes these.
void members(Members& m, Contract& contract);
Violation violation(const Contract& contract, const Case& c);
Violation violation(const Contract& contract, const Pass& c);
Exclusions exclusions_of(const Contract& stated, const Contract& found);

}  // namespace attnfuzz::backward
