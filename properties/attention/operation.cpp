#include "properties/attention/operation.hpp"

#include "properties/attention/generate/directed.hpp"

#include <ranges>

namespace attnfuzz::attention {

// Each is defined in a file of its own in suite/.
extern const Property kMatchesOracle, kPageOrder, kOtherLayout, kAloneOrBatched, kAnySplitCount, kRepeats,
    kCallAfterCall, kGraphReplay, kDraftTokens, kChunkedPrefill, kMicroBatches, kSharedPrefix, kServingEngine,
    kTreePaths, kAccuracy, kJustOutside;

std::vector<attnfuzz::Property> properties_of(Operation /*operation*/) {
  return {kMatchesOracle, kPageOrder,   kOtherLayout, kAloneOrBatched, kAnySplitCount, kRepeats,
          kCallAfterCall, kGraphReplay, kDraftTokens, kChunkedPrefill, kMicroBatches,  kSharedPrefix,
          kServingEngine, kTreePaths,   kAccuracy,    kJustOutside};
}

std::vector<DirectedCase> directed_cases(const Contract& contract) {
  std::vector<DirectedCase> cases;
  for (const Feature feature : contract.features.members())
    cases.push_back({directed_case(contract, feature), {feature}});
  for (const ScaledFormat& format : contract.scaled_formats | std::views::drop(1)) {
    Contract one = contract;
    one.scaled_formats = {format};
    cases.push_back({directed_case(one, Feature::scaled_kv), {Feature::scaled_kv}});
  }
  return cases;
}

Features implied_features(const Contract& contract) {
  Features implied = Features{Feature::packed} | (contract.always & kStageFeatures);
  implied.set(Feature::paged, !contract.has(Feature::packed));
  implied.set(Feature::mla, !contract.has(Feature::mla));
  return implied;
}

Contract with_every_claim(Contract contract) {
  contract.alignment = 1;
  contract.strided_columns = contract.strided_lse = contract.strided_table = true;
  contract.nonpositive_scale = contract.any_unused_memory = contract.any_table_padding =
      contract.any_invalid_index = true;
  return contract;
}

const char* claim_needed(const Case& c) {
  for (const Call& call : c.calls) {
    const auto& paging = call.placement.paging;
    if (call.placement.unused != Filler::loud) return "any_unused_memory";
    if (paging && paging->padding != TablePadding::spare_page) return "any_table_padding";
    if (call.lists && call.lists->invalid != InvalidEntry::minus_one) return "any_invalid_index";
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
