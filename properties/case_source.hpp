// The cases of a run: first the operation's directed cases, then one of each property, then any.
#pragma once

#include "properties/operations.hpp"

namespace attnfuzz {

/// Increment this whenever the same seed and index would generate a different case.
inline constexpr int kGeneratorVersion = 2;

/// Throws an Error for a name that is no property's.
void check_property_names(std::span<const std::string> names);

class CaseSource {
 public:
  /// `only` names the properties wanted, or is empty for all.
  CaseSource(Contract contract, std::uint64_t seed, std::span<const std::string> only = {});
  /// From now on, a case past the contract's max_work is replaced by a long, thin one.
  void thin_large_cases() { thins_ = true; }
  bool is_thinned(std::int64_t index) const { return thin_at(index).has_value(); }

  /// The wanted properties that have a meaning under the contract.
  const std::vector<const Property*>& properties() const { return properties_; }
  /// Those of `names` that have none.
  std::vector<std::string> lacking(std::span<const std::string> names) const;

  /// The case depends only on the contract, the seed, the properties and the index. There must be a property.
  DrawnCase at(std::int64_t index) const;
  /// The claimed features that have not had their turn if a run ends before the cases `first`, `first + step`
  /// and so on.
  Features awaited(std::int64_t first, std::int64_t step) const;
  /// For a subject that compiles: a number that neighbouring cases of one configuration share.
  std::optional<std::int64_t> run_of(std::int64_t index) const;
  /// For a fuzzer: a case of one of the properties that are `fuzzed`.
  DrawnCase draw(Choices& choices, Size largest) const;

 private:
  DrawnCase at_full_size(std::int64_t index) const;
  std::optional<Case> thin_at(std::int64_t index) const;
  const Property* pick(Choices& choices, bool fuzzing) const;

  Contract contract_;
  std::uint64_t seed_;
  std::vector<const Property*> properties_;
  const Property* main_ = nullptr;  ///< Null if it is not wanted.
  std::vector<DirectedCase> directed_;
  bool thins_ = false;
};

}  // namespace attnfuzz
