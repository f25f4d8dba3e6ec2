// A property is a way to draw cases. Judging is the same for all: the harness holds every call to the oracle,
// and compares bits between calls where the contract claims it. So a saved case replays without its property.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "problem/case.hpp"
#include "problem/contract.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/choices.hpp"

namespace attnfuzz {

/// Raised by any change that gives another case n of some seed. Version 2 added thin cases.
inline constexpr int kGeneratorVersion = 2;
inline constexpr int kFirstVersionWithThinCases = 2;

struct Property {
  const char* name;
  const char* summary;
  int weight;      ///< Its share of a run's cases.
  Features needs;  ///< Without these in the contract, it has no meaning.
  Case (*draw)(Choices& choices, const Contract& contract, Size largest);
  /// For what `needs` cannot say.
  bool (*applies)(const Contract& contract) = [](const Contract&) { return true; };
  bool fuzzed = true;  ///< False if its cases are too large for a fuzzer, or leave the contract.
};

extern const Property kMatchesOracle;
extern const Property kJustOutside;

std::span<const Property* const> all_properties();

/// Every case checks this, so it draws none of its own.
inline constexpr const char* kMemoryProperty = "leaves-memory-alone";
inline constexpr const char* kMemorySummary = "inputs, and the gaps in and around outputs, are untouched";

/// Throws an Error for a name that is no property's.
void check_property_names(std::span<const std::string> names);

struct DrawnCase {
  const Property* property;
  Case c;
};

/// The cases of a run: first one directed case per feature of the contract, then one of each property, then
/// any, with a large call now and then.
class CaseSource {
 public:
  /// `only` names the properties wanted, or is empty for all.
  CaseSource(Contract contract, std::uint64_t seed, std::span<const std::string> only = {});

  /// From now on, a case past the contract's max_work is replaced by a long, thin one.
  void thin_large_cases() { thins_ = true; }
  bool is_thinned(std::int64_t index) const;

  /// Those wanted that the contract gives a meaning.
  const std::vector<const Property*>& properties() const { return properties_; }

  /// Those of `names` that it does not give one.
  std::vector<std::string> lacking(std::span<const std::string> names) const;

  /// Depends on nothing but the contract, the seed, the properties and the index. There must be a property.
  DrawnCase at(std::int64_t index) const;

  /// The claimed features that still await their turn if a run ends before the cases `first`, `first + step`
  /// and so on.
  Features awaited(std::int64_t first, std::int64_t step) const;

  /// For a subject that compiles: a number that neighbouring cases of one configuration share.
  std::optional<std::int64_t> run_of(std::int64_t index) const;

  /// For a fuzzer: a case of one of the properties that are `fuzzed`.
  DrawnCase draw(Choices& choices, Size largest) const;

 private:
  DrawnCase at_full_size(std::int64_t index) const;
  const Property* pick(Choices& choices, bool fuzzing) const;

  Contract contract_;
  std::uint64_t seed_;
  std::vector<const Property*> properties_;
  std::vector<Feature> directed_;
  std::vector<MergeCase> directed_merges_;
  bool thins_ = false;
};

}  // namespace attnfuzz
