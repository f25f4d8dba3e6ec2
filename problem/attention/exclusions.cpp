#include "problem/attention/exclusions.hpp"

#include <fmt/core.h>

namespace attnfuzz {
namespace {

/// The options that an attention library may have, as opposed to variants of those or ways to lay out memory.
constexpr Features kMainOptions =
    (kMathFeatures - Features{Feature::alibi_per_request, Feature::descale}) |
    Features{Feature::lse,    Feature::v_head_size, Feature::paged,         Feature::splits, Feature::graph,
             Feature::append, Feature::bool_mask,   Feature::additive_mask, Feature::fp8_kv, Feature::mla};

/// Probing tries all of the common sizes that this is called with.
std::vector<int> lacking_in(const Sizes& sizes, std::vector<int> common) {
  std::erase_if(common, [&](int size) { return sizes.has(size); });
  return common;
}

std::vector<std::string> limits_of(const Contract& contract) {
  const Contract usual =
      contract.has(Feature::merge) ? parse_contract(R"({"features": ["merge"]})") : Contract{};
  std::vector<std::string> limits;
  for (const auto& [key, member] : {std::pair{"max_q_len", &Contract::max_q_len},
                                    {"max_kv_len", &Contract::max_kv_len},
                                    {"max_batch", &Contract::max_batch},
                                    {"max_heads", &Contract::max_heads},
                                    {"max_splits", &Contract::max_splits},
                                    {"min_window", &Contract::min_window}}) {
    if (contract.*member != usual.*member) limits.push_back(fmt::format("{} {}", key, contract.*member));
  }
  if (contract.max_work != usual.max_work) limits.push_back(fmt::format("max_work {}", contract.max_work));
  if (!contract.lengths.empty()) limits.push_back("lengths " + contract.lengths.text());
  if (!contract.always.empty()) limits.push_back("always " + contract.always.text());
  const Features expected = contract.has(Feature::planner) ? kPlannerFeatures
                            : contract.has(Feature::merge)
                                ? kMergeFeatures
                                : consistent(contract.features | kExpectedFeatures) & kExpectedFeatures;
  if (const Features without = expected - contract.features; !without.empty())
    limits.push_back("without " + without.text());
  for (const auto& [one, other] : contract.apart)
    limits.push_back(fmt::format("{} never with {}", name_of(one), name_of(other)));
  for (const auto& [one, other] : contract.only_with)
    limits.push_back(fmt::format("{} only with {}", name_of(one), name_of(other)));
  return limits;
}

}  // namespace

Exclusions exclusions_of(const Contract& stated, const Contract& found, Features refused) {
  if (stated.unstated.has(Probed::features))
    refused = refused | (kMainOptions - kOptInFeatures - stated.not_probed - found.features);
  Exclusions excluded{.refused = {.features = refused}, .limits = limits_of(found)};
  if (found.has(Feature::planner)) return excluded;
  const auto side_for = [&](Probed part) -> LeftOut& {
    return stated.unstated.has(part) ? excluded.refused : excluded.unclaimed;
  };
  side_for(Probed::dtypes).dtypes = EnumSet<Dtype>{Dtype::bf16, Dtype::fp16, Dtype::fp32} - found.dtypes;
  side_for(Probed::head_dims).head_sizes = lacking_in(found.head_dims, {32, 64, 80, 96, 128, 192, 256});
  if (found.has(Feature::paged))
    side_for(Probed::page_sizes).page_sizes = lacking_in(found.page_sizes, {1, 16, 32, 64, 128, 256});
  if (!found.has(Feature::merge)) excluded.unclaimed.features = kMainOptions - found.features - refused;
  return excluded;
}

}  // namespace attnfuzz
