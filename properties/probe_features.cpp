#include "properties/probe_features.hpp"

#include <algorithm>

#include "problem/features_used.hpp"
#include "properties/conform.hpp"
#include "properties/directed.hpp"

namespace attnfuzz {
namespace {

constexpr Features kMasks{Feature::bool_mask, Feature::additive_mask};

/// Those that a kernel may well refuse to combine.
constexpr Features kCrossed =
    kMathFeatures | kMasks | Features{Feature::right_window, Feature::lse,    Feature::v_head_size,
                                      Feature::paged,        Feature::splits, Feature::append,
                                      Feature::fp8_kv};

bool takes_every_broadcast(const Accepts& accepts, const Contract& trial) {
  using enum Axis;
  Case c = directed_case(trial, Feature::broadcast_mask);
  Mask& mask = *c.calls.front().mask;
  for (const EnumSet<Axis> axes : {EnumSet{batch, head}, {batch}, {head, token}, {column}}) {
    for (const Broadcasting way : every<Broadcasting>()) {
      mask.broadcast = axes;
      mask.broadcasting = way;
      if (!accepts(c)) return false;
    }
  }
  return true;
}

void probe_one(const Accepts& accepts, Feature feature, Contract& found) {
  Contract trial = found;
  trial.features.set(feature);
  if (!consistent(trial.features).has(feature)) return;
  if (feature == Feature::broadcast_mask)
    return found.features.set(feature, takes_every_broadcast(accepts, trial));
  if (accepts(directed_case(trial, feature))) return found.features.set(feature);
  for (const Feature other : {Feature::causal, Feature::paged}) {
    if (!found.has(other) || features_used(plain_call(found)).has(other)) continue;
    trial.only_with = found.only_with;
    trial.only_with.push_back({feature, other});
    if (!accepts(directed_case(trial, feature))) continue;
    found = trial;
    return;
  }
}

void probe_mask_dtypes(const Accepts& accepts, Contract& found) {
  for (const Dtype type : kWideDtypes.members()) {
    const std::vector<Dtype> others = (found.dtypes - EnumSet{type}).members();
    const auto takes = [&](Dtype of_q) {
      Case c = directed_case(found, Feature::additive_mask);
      c.calls.front().dtype = of_q;
      c.calls.front().mask->type = mask_type_of(type);
      return accepts(c);
    };
    found.mask_dtypes.set(type, !others.empty() && std::all_of(others.begin(), others.end(), takes));
  }
}

/// The first is the one that the feature was found with.
void probe_fp8_dtypes(const Accepts& accepts, Contract& found) {
  Contract trial = found;
  trial.fp8_dtypes = {found.fp8_dtypes.members().back()};
  if (trial.fp8_dtypes != found.fp8_dtypes && !accepts(directed_case(trial, Feature::fp8_kv)))
    found.fp8_dtypes = found.fp8_dtypes - trial.fp8_dtypes;
}

bool takes_together(const Accepts& accepts, const Contract& found, Features features) {
  for (const auto& [one, other] : found.only_with) {
    if (features.has(one)) features.set(other);
  }
  Call call = plain_call(found);
  for (const Feature feature : features.members()) {
    if (feature != Feature::alibi || !features.has(Feature::alibi_per_request))
      add_feature(found, feature, call);
  }
  conform(call, found);
  const Case c{{call}};
  return !is_valid(c) || accepts(c);
}

/// Each try may be a compilation, so pairs are tried one by one only for a feature that the subject refuses
/// to add to all before it.
void probe_pairs(const Accepts& accepts, Contract& found) {
  const Features all = (found.features & kCrossed) - found.always;
  if (takes_together(accepts, found, all) &&
      takes_together(accepts, found, all - Features{Feature::additive_mask}))
    return;
  Features earlier;
  for (const Feature feature : all.members()) {
    if (!takes_together(accepts, found, earlier | Features{feature})) {
      for (const Feature other : earlier.members()) {
        if (!takes_together(accepts, found, {other, feature})) found.apart.push_back({other, feature});
      }
    }
    earlier.set(feature);
  }
}

}  // namespace

/// What every subject is expected to handle is not probed: refusing it is a fault until the contract lists it
/// under "without". A graph cannot be refused, so it has to be claimed.
void probe_features(const Accepts& accepts, Features candidates, Contract& found) {
  const Features settled = kExpectedFeatures | kPlannerFeatures | kOnlyInMerges | found.features |
                           Features{Feature::packed, Feature::paged, Feature::graph, Feature::cache_layout};
  // Descales come before it in the list, and need it.
  if ((candidates - settled).has(Feature::fp8_kv)) probe_one(accepts, Feature::fp8_kv, found);
  for (const Feature feature : (candidates - settled - Features{Feature::fp8_kv}).members())
    probe_one(accepts, feature, found);
  if (found.has(Feature::fp8_kv) && !settled.has(Feature::fp8_kv)) probe_fp8_dtypes(accepts, found);
  if (found.head_dims.nearest(1) == found.head_dims.nearest(limits::kHeadSize))
    found.features.set(Feature::v_head_size, false);
  found.features = consistent(found.features);
  if (found.has(Feature::additive_mask) && found.mask_dtypes.empty()) probe_mask_dtypes(accepts, found);
  probe_pairs(accepts, found);
}

}  // namespace attnfuzz
