#include "properties/property.hpp"

#include <algorithm>
#include <array>

#include "problem/attention/configuration.hpp"
#include "problem/attention/features_used.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/directed.hpp"
#include "properties/case_gen.hpp"
#include "properties/merge/draw.hpp"
#include "support/error.hpp"

namespace attnfuzz {

// Each is defined in a file of its own in suite/.
extern const Property kAccuracy, kPageOrder, kOtherLayout, kAloneOrBatched, kAnySplitCount, kRepeats,
    kCallAfterCall, kGraphReplay, kDraftTokens, kChunkedPrefill, kMicroBatches, kSharedPrefix, kServingEngine,
    kTreePaths, kBatchSplit, kMergesParts;

namespace {

/// Left to chance, some kinds of large call would miss a run. A prime spreads them over workers and shards.
constexpr std::int64_t kTurnsPerLargeCall = 47;
constexpr std::int64_t kTurnsPerSweep = 331;
constexpr std::int64_t kFirstSweep = 70;

/// Runs of cases share a configuration. They start short, so that a short run crosses many features, and
/// double four times.
std::int64_t configuration_number(std::int64_t turn, std::int64_t run) {
  constexpr std::int64_t kRunsOfALength = 32;
  std::int64_t before = 0;
  for (int doublings = 0; doublings < 4 && turn >= kRunsOfALength * run; ++doublings, run *= 2) {
    turn -= kRunsOfALength * run;
    before += kRunsOfALength;
  }
  return before + turn / run;
}

Call draw_model(Contract contract, std::uint64_t seed, std::int64_t number) {
  // A stride that is far for the model's lengths could be past the limit for others.
  contract.features = contract.features - Features{Feature::far_offsets, Feature::empty_batch};
  RandomChoices choices(random_for(seed, ~static_cast<std::uint64_t>(number)));
  return draw_call(choices, contract, Size::small);
}

}  // namespace

std::span<const Property* const> all_properties() {
  static constexpr std::array kAll{
      &kMatchesOracle, &kPageOrder,   &kOtherLayout, &kAloneOrBatched, &kAnySplitCount, &kRepeats,
      &kCallAfterCall, &kGraphReplay, &kDraftTokens, &kChunkedPrefill, &kMicroBatches,  &kSharedPrefix,
      &kServingEngine, &kTreePaths,   &kAccuracy,    &kJustOutside,    &kBatchSplit,    &kMergesParts};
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
        only.empty() || named(property->name) ||
        ((property == &kMatchesOracle || property == &kMergesParts) && named(kMemoryProperty));
    const bool applies = contract_.features.has_all(property->needs) &&
                         property->needs.has(Feature::planner) == contract_.has(Feature::planner) &&
                         property->needs.has(Feature::merge) == contract_.has(Feature::merge) &&
                         property->applies(contract_);
    if (wanted && applies) properties_.push_back(property);
  }
  if (!properties_.empty() && properties_.front() == &kMatchesOracle)
    directed_ = contract_.features.members();
  if (contract_.has(Feature::merge)) directed_merges_ = directed_merges(contract_);
}

std::vector<std::string> CaseSource::lacking(std::span<const std::string> names) const {
  std::vector<std::string> found;
  for (const std::string& name : names) {
    const Property& usual = contract_.has(Feature::merge) ? kMergesParts : kMatchesOracle;
    const std::string_view drawn = name == kMemoryProperty ? std::string_view(usual.name) : name;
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

std::optional<std::int64_t> CaseSource::run_of(std::int64_t index) const {
  if (!contract_.compiles()) return std::nullopt;
  const std::int64_t directed = std::ssize(directed_);
  if (index < directed) return index;
  return directed + configuration_number(index - directed, contract_.cases_per_configuration);
}

Features CaseSource::awaited(std::int64_t first, std::int64_t step) const {
  // A planner has no directed cases, and neither has a run of a few chosen properties. Such a run needs at
  // least as many cases as the directed ones would have been.
  if (directed_.empty() && directed_merges_.empty()) {
    const bool waits = contract_.has(Feature::planner) || first < std::ssize(contract_.features.members());
    return waits ? contract_.features : Features{};
  }
  Features features;
  for (std::int64_t i = first; i < std::ssize(directed_); i += step) features.set(directed_[i]);
  for (std::int64_t i = first; i < std::ssize(directed_merges_); i += step)
    features = features | features_used(directed_merges_[i]);
  return features;
}

bool CaseSource::is_thinned(std::int64_t index) const {
  return thins_ && !directed_.empty() && work_of(at_full_size(index).c) > contract_.max_work;
}

DrawnCase CaseSource::at(std::int64_t index) const {
  if (!is_thinned(index)) return at_full_size(index);
  RandomChoices choices(rc::Random({seed_, static_cast<std::uint64_t>(index), 1, 0}));
  return {&kMatchesOracle, {{draw_thin_call(choices, contract_)}}};
}

DrawnCase CaseSource::at_full_size(std::int64_t index) const {
  if (index < std::ssize(directed_merges_)) return {&kMergesParts, {.merge = directed_merges_[index]}};
  if (index < std::ssize(directed_)) return {&kMatchesOracle, directed_case(contract_, directed_[index])};
  RandomChoices choices(random_for(seed_, index));
  const std::int64_t turn = index - std::ssize(directed_);
  if (properties_.front() == &kMatchesOracle && (turn + 1) % kTurnsPerLargeCall == 0) {
    choices.extreme = turn / kTurnsPerLargeCall;
    return {&kMatchesOracle, {{draw_call(choices, contract_, Size::large)}}};
  }
  if (properties_.front() == &kMatchesOracle && turn % kTurnsPerSweep == kFirstSweep)
    return {&kMatchesOracle, alignment_sweep(contract_, turn / kTurnsPerSweep)};
  Call model;
  if (contract_.compiles()) {
    model = draw_model(contract_, seed_, configuration_number(turn, contract_.cases_per_configuration));
    choices.model = &model;
  }
  const Property* property = turn < std::ssize(properties_) ? properties_[turn] : pick(choices, false);
  Case c = property->draw(choices, contract_, Size::large);
  // Some properties change the configuration, which costs a compilation each time, so they give up most
  // turns.
  const auto departs = [&](const Call& call) { return configuration_of(call) != configuration_of(model); };
  if (contract_.compiles() && turn >= std::ssize(properties_) && properties_.front() == &kMatchesOracle &&
      property != &kMatchesOracle && std::any_of(c.calls.begin(), c.calls.end(), departs) &&
      !choices.one_in(4)) {
    return {&kMatchesOracle, kMatchesOracle.draw(choices, contract_, Size::medium)};
  }
  return {property, std::move(c)};
}

}  // namespace attnfuzz
