#include "properties/attention/probe/features.hpp"

#include <algorithm>
#include <iterator>
#include <set>

#include "problem/attention/features_used.hpp"
#include "problem/attention/option_features.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/directed.hpp"

namespace attnfuzz::attention {
namespace {

constexpr Features kMasks{Feature::bool_mask, Feature::additive_mask};

/// The features that a kernel may refuse to combine.
constexpr Features kCrossed =
    kMathFeatures | kMasks | Features{Feature::right_window, Feature::lse,    Feature::v_head_size,
                                      Feature::paged,        Feature::splits, Feature::append,
                                      Feature::fp8_kv,       Feature::rotary};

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
    // The other feature may rule this one out, and then the call would show nothing.
    const Case c = directed_case(trial, feature);
    if (!features_used(c).has(feature) || !accepts(c)) continue;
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

/// Finds the FP8 types, whether Q must be FP8 too, and the head sizes for FP8.
void probe_fp8(const Accepts& accepts, Features candidates, Contract& found) {
  Contract trial = found;
  trial.features.set(Feature::fp8_kv);
  const auto takes = [&](Dtype dtype, int size) {
    Contract one = trial;
    one.fp8_dtypes = {dtype};
    one.fp8_head_dims = Sizes{.listed = {size}};
    return accepts(directed_case(one, Feature::fp8_kv));
  };
  const Sizes& sizes = found.fp8_head_dims ? *found.fp8_head_dims : found.head_dims;
  std::set<int> usual(sizes.listed.begin(), sizes.listed.end());
  for (const int size : {8, 16, 32, 64, 72, 80, 96, 128, 192, 256}) usual.insert(sizes.nearest(size));
  const auto types_taken = [&] {
    EnumSet<Dtype> types;
    for (const Dtype type : found.fp8_dtypes.members())
      types.set(type, takes(type, sizes.nearest(64)) || takes(type, sizes.nearest(128)));
    return types;
  };
  trial.fp8_dtypes = types_taken();
  if (trial.fp8_dtypes.empty() && candidates.has(Feature::fp8_qkv)) {
    trial.features.set(Feature::fp8_qkv);
    trial.only_with.push_back({Feature::fp8_kv, Feature::fp8_qkv});
    trial.fp8_dtypes = types_taken();
  }
  if (trial.fp8_dtypes.empty()) return;
  Sizes taken{.max = sizes.max};
  std::copy_if(usual.begin(), usual.end(), std::back_inserter(taken.listed),
               [&](int size) { return takes(trial.fp8_dtypes.members().front(), size); });
  if (!taken.listed.empty() && taken.listed.size() < usual.size()) trial.fp8_head_dims = taken;
  found = trial;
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

/// Each try may need a compilation. So a feature's pairs are tried one by one only if the subject refuses it
/// together with all the earlier features.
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

/// An MLA shape replaces the other head sizes, so its pairs with other features are probed separately.
void probe_pairs_with(const Accepts& accepts, Feature shape, Contract& found) {
  if (!found.has(shape) || found.always.has(shape)) return;
  const Features others = (found.features & kCrossed) - found.always - Features{Feature::v_head_size};
  if (takes_together(accepts, found, others | Features{shape})) return;
  for (const Feature other : others.members()) {
    if (other != Feature::descale && !takes_together(accepts, found, {other, shape}))
      found.apart.push_back({other, shape});
  }
}

}  // namespace

/// Expected features are not probed, because refusing one is a fault unless the contract lists it under
/// "without". A subject cannot refuse a graph, so that feature has to be claimed.
void probe_features(const Accepts& accepts, Features candidates, Contract& found) {
  const Features settled = kExpectedFeatures | found.features |
                           Features{Feature::packed, Feature::paged, Feature::graph, Feature::cache_layout};
  if ((candidates - settled).has(Feature::fp8_kv)) probe_fp8(accepts, candidates, found);
  for (const Feature feature : (candidates - settled - found.features - Features{Feature::fp8_kv}).members())
    probe_one(accepts, feature, found);
  if (found.head_dims.nearest(1) == found.head_dims.nearest(limits::kHeadSize))
    found.features.set(Feature::v_head_size, false);
  found.features = consistent(found.features);
  if (found.has(Feature::additive_mask) && found.mask_dtypes.empty()) probe_mask_dtypes(accepts, found);
  probe_pairs(accepts, found);
  for (const Feature shape : {Feature::mla, Feature::mla_absorbed}) probe_pairs_with(accepts, shape, found);
}

}  // namespace attnfuzz::attention
