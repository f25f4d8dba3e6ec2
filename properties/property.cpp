#include "properties/property.hpp"

#include <algorithm>
#include <array>

#include "problem/error.hpp"
#include "properties/case_gen.hpp"
#include "properties/directed.hpp"

namespace attnfuzz {

// Each is defined in a file of its own in suite/.
extern const Property kAccuracy, kPageOrder, kOtherLayout, kAloneOrBatched, kAnySplitCount, kRepeats,
    kCallAfterCall, kGraphReplay, kDraftTokens, kChunkedPrefill, kMicroBatches, kSharedPrefix, kServingEngine,
    kBatchSplit;

std::span<const Property* const> all_properties() {
  static constexpr std::array kAll{&kMatchesOracle, &kPageOrder,      &kOtherLayout,   &kAloneOrBatched,
                                   &kAnySplitCount, &kRepeats,        &kCallAfterCall, &kGraphReplay,
                                   &kDraftTokens,   &kChunkedPrefill, &kMicroBatches,  &kSharedPrefix,
                                   &kServingEngine, &kAccuracy,       &kJustOutside,   &kBatchSplit};
  return kAll;
}

void check_property_names(std::span<const std::string> names) {
  const auto all = all_properties();
  for (const std::string& name : names) {
    if (name == kMemoryProperty ||
        std::any_of(all.begin(), all.end(), [&](const Property* p) { return p->name == name; }))
      continue;
    throw Error("there is no property named " + name + "; `attnfuzz list` shows them");
  }
}

CaseSource::CaseSource(Contract contract, std::uint64_t seed, std::span<const std::string> only)
    : contract_(std::move(contract)), seed_(seed) {
  const auto named = [&](const char* name) {
    return std::find(only.begin(), only.end(), name) != only.end();
  };
  for (const Property* property : all_properties()) {
    const bool wanted =
        only.empty() || named(property->name) || (property == &kMatchesOracle && named(kMemoryProperty));
    const bool applies = contract_.features.has_all(property->needs) &&
                         property->needs.has(Feature::planner) == contract_.has(Feature::planner) &&
                         property->applies(contract_);
    if (wanted && applies) properties_.push_back(property);
  }
  if (!properties_.empty() && properties_.front() == &kMatchesOracle)
    directed_ = contract_.features.members();
}

std::vector<std::string> CaseSource::lacking(std::span<const std::string> names) const {
  std::vector<std::string> found;
  for (const std::string& name : names) {
    const std::string_view drawn = name == kMemoryProperty ? std::string_view(kMatchesOracle.name) : name;
    if (std::none_of(properties_.begin(), properties_.end(),
                     [&](const Property* p) { return p->name == drawn; }))
      found.push_back(name);
  }
  return found;
}

const Property* CaseSource::pick(Choices& choices, bool fuzzing) const {
  std::vector<const Property*> lots;
  for (const Property* property : properties_)
    lots.insert(lots.end(), property->fuzzed || !fuzzing ? property->weight : 0, property);
  return choices.pick(lots);
}

DrawnCase CaseSource::draw(Choices& choices, Size largest) const {
  const Property* property = pick(choices, true);
  return {property, property->draw(choices, contract_, largest)};
}

DrawnCase CaseSource::at(std::int64_t index) const {
  if (index < std::ssize(directed_)) return {&kMatchesOracle, directed_case(contract_, directed_[index])};
  RandomChoices choices(random_for(seed_, index));
  const std::int64_t turn = index - std::ssize(directed_);
  const Property* property = turn < std::ssize(properties_) ? properties_[turn] : pick(choices, false);
  return {property, property->draw(choices, contract_, Size::large)};
}

}  // namespace attnfuzz
