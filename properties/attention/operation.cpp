#include "properties/attention/operation.hpp"

#include <algorithm>

#include "properties/attention/generate/directed.hpp"
#include "properties/case_gen.hpp"

namespace attnfuzz::attention {

// Each is defined in a file of its own in suite/.
extern const Property kMatchesOracle, kPageOrder, kOtherLayout, kAloneOrBatched, kAnySplitCount, kRepeats,
    kCallAfterCall, kGraphReplay, kDraftTokens, kChunkedPrefill, kMicroBatches, kSharedPrefix, kServingEngine,
    kTreePaths, kAccuracy, kJustOutside;

namespace {

/// Large calls get fixed turns, so that a run misses no kind. A prime period spreads them over the shards.
constexpr std::int64_t kTurnsPerLargeCall = 47;
constexpr std::int64_t kTurnsPerSweep = 331;
constexpr std::int64_t kFirstSweep = 70;

Call draw_model(Contract contract, std::uint64_t seed, std::int64_t number) {
  // A stride that gives far offsets with the model's lengths could exceed the span limit with other lengths.
  contract.features = contract.features - Features{Feature::far_offsets, Feature::empty_batch};
  RandomChoices choices(random_for(seed, ~static_cast<std::uint64_t>(number)));
  return draw_call(choices, contract, Size::small);
}

}  // namespace

std::vector<attnfuzz::Property> properties_of(Operation /*operation*/) {
  return {kMatchesOracle, kPageOrder,   kOtherLayout, kAloneOrBatched, kAnySplitCount, kRepeats,
          kCallAfterCall, kGraphReplay, kDraftTokens, kChunkedPrefill, kMicroBatches,  kSharedPrefix,
          kServingEngine, kTreePaths,   kAccuracy,    kJustOutside};
}

std::vector<DirectedCase> directed_cases(const Contract& contract) {
  std::vector<DirectedCase> cases;
  for (const Feature feature : contract.features.members())
    cases.push_back({directed_case(contract, feature), {feature}});
  return cases;
}

DrawnCase draw_turn(const Contract& contract, const Turn& turn) {
  Choices& choices = turn.choices;
  if (turn.main != nullptr && (turn.number + 1) % kTurnsPerLargeCall == 0) {
    choices.extreme = turn.number / kTurnsPerLargeCall;
    return {turn.main, Case{{draw_call(choices, contract, Size::large)}}};
  }
  if (turn.main != nullptr && turn.number % kTurnsPerSweep == kFirstSweep)
    return {turn.main, alignment_sweep(contract, turn.number / kTurnsPerSweep)};
  if (!contract.compiles()) return turn.draw_any();

  const Call model = draw_model(contract, turn.seed, configuration_number(turn.number, contract));
  choices.model = &model;
  DrawnCase drawn = turn.draw_any();
  // A property that changes the configuration costs a compilation, so the main one takes most of its turns.
  const auto departs = [&](const Call& call) { return configuration_of(call) != configuration_of(model); };
  if (!turn.is_first_round && turn.main != nullptr && drawn.property != turn.main &&
      std::ranges::any_of(drawn.c.as<Case>().calls, departs) && !choices.one_in(4))
    drawn = {turn.main, kMatchesOracle.draw(choices, contract, Size::medium)};
  choices.model = nullptr;
  return drawn;
}

Features implied_features(const Contract& contract) {
  Features implied{Feature::packed};
  implied.set(Feature::paged, !contract.has(Feature::packed));
  implied.set(Feature::mla, !contract.has(Feature::mla));
  return implied;
}

Contract with_every_claim(Contract contract) {
  contract.alignment = 1;
  contract.strided_columns = contract.strided_lse = contract.strided_table = true;
  contract.nonpositive_scale = contract.any_unused_memory = contract.any_table_padding = true;
  return contract;
}

const char* claim_needed(const Case& c) {
  for (const Call& call : c.calls) {
    const auto& paging = call.placement.paging;
    if (call.placement.unused != Filler::loud) return "any_unused_memory";
    if (paging && paging->padding != TablePadding::spare_page) return "any_table_padding";
    if (call.options.scale.value_or(1) <= 0) return "nonpositive_scale";
  }
  return nullptr;
}

Traits own_traits(const Case& c) {
  const Call& call = c.calls.back();
  return {0x100 + static_cast<unsigned>(call.values.scores), 0x200 + static_cast<unsigned>(call.values.v),
          0x300 + static_cast<unsigned>(call.placement.unused)};
}

}  // namespace attnfuzz::attention
