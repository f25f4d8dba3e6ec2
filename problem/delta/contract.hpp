// What a kernel of the delta rule promises to handle. docs/reference/delta-rule.md describes the file.
#pragma once

#include "problem/delta/case.hpp"
#include "problem/tensor/contract.hpp"

namespace attnfuzz::delta {

/// The features that a subject has unless its contract lists them under "without".
inline constexpr Features kExpected{Feature::scale,
                                    Feature::gqa,
                                    Feature::v_head_size,
                                    Feature::packed,
                                    Feature::several_requests,
                                    Feature::empty_requests,
                                    Feature::initial_state,
                                    Feature::final_state,
                                    Feature::strong_decay,
                                    Feature::strides,
                                    Feature::stream};
/// A subject with a pool has these too, on the same terms.
inline constexpr Features kExpectedOfPools{Feature::far_offsets, Feature::padded_slots};
inline constexpr Features kPoolFeatures =
    kExpectedOfPools | Features{Feature::state_pool, Feature::pooled_prefill, Feature::drafts,
                                Feature::null_slots, Feature::has_initial_state};
/// The options of a layer that a contract can keep apart.
inline constexpr Features kModelFeatures{
    Feature::channel_gate, Feature::softplus_gate,        Feature::bounded_gate, Feature::l2norm,
    Feature::beta_sigmoid, Feature::negative_eigenvalues, Feature::scale,        Feature::gqa,
    Feature::v_head_size,  Feature::narrow_gate,          Feature::wide_beta,    Feature::narrow_state,
    Feature::v_first};
/// The features that a contract can demand of every call.
inline constexpr Features kDemandable{
    Feature::scale,        Feature::packed,        Feature::initial_state, Feature::final_state,
    Feature::channel_gate, Feature::softplus_gate, Feature::bounded_gate,  Feature::l2norm,
    Feature::beta_sigmoid, Feature::narrow_gate,   Feature::wide_beta,     Feature::narrow_state,
    Feature::v_first,      Feature::state_pool,    Feature::drafts,        Feature::has_initial_state};

struct Contract : TensorContract {
  Contract() {
    features = kExpected | Features{Feature::delta};
    dtypes = {Dtype::fp16, Dtype::bf16};
  }

  Rounding rounding;
  int max_batch = kMostSequences;
  int max_len = kMostTokens;
  int max_heads = kMostHeads;
  /// What the table holds for a missing slot. If that is 0, no sequence may use slot 0.
  int null_slot = kNoSlot;

  /// No call has all the features of one of these sets, which are among kModelFeatures.
  std::vector<Features> apart;

  // Probing settles these, and leaves them empty.
  Features unless_refused;
  Features if_right;
  /// The subject either always has such a feature or never has it, and a right answer tells which.
  Features guesses;

  /// How probing knew the algorithm. This is not part of the file.
  std::string algorithm_source;

  bool operator==(const Contract&) const = default;
};

/// Drops the features that need one which is missing.
Features consistent(Features features);

/// The scope's lines on how the kernel was taken to round. `source` says how its algorithm is known.
std::vector<std::string> assumptions_of(const Rounding& rounding, std::string_view source);
/// The scope's lines on what no verdict on the delta rule covers.
std::vector<std::string> never_checked(bool has_l2norm);

struct Operation {
  using Case = delta::Case;
  using Contract = delta::Contract;
  static constexpr OperationInfo kInfo{.subject = "a kernel of the delta rule",
                                       .case_key = "delta",
                                       .marker = Feature::delta,
                                       .features = kDeltaFeatures,
                                       .expected = kExpected,
                                       .fuzz_target = "delta",
                                       .item = "sequence"};
};

// problem/contract.hpp describes these.
void members(Members& m, Contract& contract);
Violation violation(const Contract& contract, const Case& c);
Exclusions exclusions_of(const Contract& stated, const Contract& found);

}  // namespace attnfuzz::delta
