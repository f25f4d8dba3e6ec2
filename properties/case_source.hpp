// A run starts with the operation's directed cases, then has one case of each property, and then random ones.
#pragma once

#include "properties/operations.hpp"

namespace attnfuzz {

/// Increment this whenever the same seed and index would generate a different case.
inline constexpr int kGeneratorVersion = 7;

/// Throws an Error if a name does not belong to any property.
void check_property_names(std::span<const std::string> names);

class CaseSource {
 public:
  /// `only` names the properties wanted, or is empty for all. The default scale is that of a slow device.
  CaseSource(Contract contract, std::uint64_t seed, std::span<const std::string> only = {},
             std::optional<RunScale> scale = std::nullopt);
  /// After this call, a case above the contract's max_work is replaced by a long one with few heads.
  void thin_large_cases() { thins_ = true; }

  /// The wanted properties that apply to the contract.
  const std::vector<const Property*>& properties() const { return properties_; }
  /// The members of `names` that do not apply to it.
  std::vector<std::string> lacking(std::span<const std::string> names) const;

  /// The case depends only on the contract, the seed, the properties, the scale and the index. There must be
  /// a property.
  DrawnCase at(std::int64_t index) const;
  /// The claimed features that have not had their turn if a run ends before the cases `first`, `first + step`
  /// and so on.
  Features awaited(std::int64_t first, std::int64_t step) const;
  /// For a subject that compiles, returns a number that consecutive cases of one configuration share.
  std::optional<std::int64_t> run_of(std::int64_t index) const;
  /// The combinations that a run of this many cases has not found to be impossible. It is empty without a
  /// plan.
  Combinations possible_in(std::int64_t cases) const;
  /// Draws a case for a fuzzer, from one of the properties that are `fuzzed`.
  DrawnCase draw(Choices& choices, Size largest) const;

 private:
  DrawnCase at_full_size(std::int64_t index) const;
  TurnPlace place_of(std::int64_t index) const;
  const Property* pick(Choices& choices, bool fuzzing) const;

  Contract contract_;
  std::uint64_t seed_;
  RunScale scale_;
  std::shared_ptr<CoveringPlan> plan_;
  std::vector<const Property*> properties_;
  const Property* main_ = nullptr;  ///< The main property, or null if it is not wanted.
  std::vector<DirectedCase> directed_;
  std::int64_t sweep_length_ = 0;
  bool thins_ = false;
};

}  // namespace attnfuzz
