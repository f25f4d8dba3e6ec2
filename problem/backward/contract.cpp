#include "problem/backward/contract.hpp"

#include <algorithm>

#include "support/error.hpp"
#include "support/members.hpp"

namespace attnfuzz::backward {
namespace {

/// The features that the list in "backward" can have.
constexpr Features kOfGradients = kOnlyInBackward - Features{Feature::backward};

/// A forward contract may describe a serving kernel too, so its features of serving are dropped.
void drop_serving(const Field& root, attention::Contract& forward) {
  const bool is_paged_only = forward.not_probed.has(Feature::packed) ||
                             (!forward.unstated.has(Probed::features) && !forward.has(Feature::packed));
  if (const Features needed = forward.always & kOnlyForward; is_paged_only || !needed.empty())
    root.refuse("a backward pass cannot be checked in a subject that always needs " +
                (is_paged_only ? "a page table" : needed.text()));
  forward.features = forward.features - kOnlyForward;
  forward.also_probed = forward.also_probed - kOnlyForward;
  if (forward.unstated.has(Probed::features)) forward.not_probed = forward.not_probed | kOnlyForward;
  forward.unstated.set(Probed::page_sizes, false);
  forward.page_sizes = attention::Contract{}.page_sizes;
  forward.cache_layouts = {};
  forward.scaled_formats.clear();
  forward.list_blocks.clear();
  if (!forward.conventions.sinks_in_lse) root.at("sinks_in_lse").refuse("must be true for a backward pass");
  for (const auto& [feature, needed] : forward.only_with) {
    if (kOnlyForward.has(needed)) forward.features.set(feature, false);
  }
}

}  // namespace

attention::Contract forward_of(const Contract& contract) {
  attention::Contract forward = static_cast<const attention::Contract&>(contract);
  forward.features = forward.features - kOnlyInBackward;
  forward.unstated.set(Probed::backward, false);
  if (forward.max_work != INT64_MAX)
    forward.max_work = std::max<std::int64_t>(forward.max_work / kWorkFactor, 1);
  return forward;
}

void set_forward(Contract& contract, const attention::Contract& forward) {
  const BasicContract before = static_cast<const BasicContract&>(contract);
  static_cast<attention::Contract&>(contract) = forward;
  contract.features = forward.features | (before.features & kOnlyInBackward);
  contract.unstated.set(Probed::backward, before.unstated.has(Probed::backward));
  contract.max_work = before.max_work;
}

void members(Members& m, Contract& contract) {
  const Field* root = m.source();
  attention::Contract forward = root != nullptr ? attention::Contract{} : forward_of(contract);
  forward.max_work = contract.max_work;
  // Otherwise the features of page tables would be written under "without".
  forward.features = forward.features | (attention::kExpectedFeatures & kOnlyForward);
  attention::members(m, forward);

  Features own = contract.features & kOfGradients;
  bool is_stated = root == nullptr && !contract.unstated.has(Probed::backward);
  const auto own_members = [&](Members& inner) {
    inner("with_forward", contract.with_forward);
    inner.stated("features", own, is_stated);
  };
  const auto read = [&](const Field& field) {
    if (!field.is_object() && !field.as<bool>()) field.refuse("must be true or an object, or be left out");
    if (field.is_object()) Members::read(field, own_members);
    is_stated = field.is_object() && field.find("features");
    if (!kOfGradients.has_all(own)) field.at("features").refuse("can only have " + kOfGradients.text());
  };
  m.custom("backward", read, [&] { return Members::write(own_members); });
  if (root == nullptr) return;

  if (const Features stray = forward.features & kOfGradients; !stray.empty())
    root->at("features").refuse(stray.text() + R"( belongs in the "features" of the object "backward")");
  drop_serving(*root, forward);
  contract.features = own | Features{Feature::backward};
  contract.unstated.set(Probed::backward, !is_stated);
  contract.max_work = forward.max_work;
  set_forward(contract, forward);
  if (is_stated && !contract.unstated.has(Probed::features)) {
    if (own.has(Feature::dlse) && !contract.has(Feature::lse)) root->refuse("dlse needs the feature lse");
    if (own.has(Feature::dmask) && !contract.has(Feature::additive_mask))
      root->refuse("dmask needs the feature additive_mask");
  }
}

Violation violation(const Contract& contract, const Case& c) {
  for (const Pass& pass : c.calls) {
    if (Violation found = violation(contract, pass)) return found;
  }
  return std::nullopt;
}

Violation violation(const Contract& contract, const Pass& c) {
  if (Violation found = attention::violation(forward_of(contract), attention::Case{{c.call}})) return found;
  if (const Features lacking = (features_used(c) & kOfGradients) - contract.features; !lacking.empty())
    return R"(the "features" of "backward" lack )" + lacking.text();
  // Under autograd, the layout of dO is up to the rest of the model, which may transpose its columns.
  TensorContract strides = static_cast<const TensorContract&>(contract);
  strides.strided_columns = strides.strided_columns || contract.with_forward;
  if (c.dout.broadcast.has(Axis::column) && !strides.strided_columns)
    return R"(dout is broadcast over its columns, which needs "strided_columns")";
  for (const Gradient gradient : every<Gradient>()) {
    const Layout& layout = c.layout(gradient);
    if (layout == Layout{}) continue;
    Geometry geometry = geometry_of(c, gradient);
    if (contract.with_forward && !layout.order.empty() && layout.order.back() != Axis::column)
      geometry.axes.clear();
    if (Violation found = stride_violation(strides, name_of(gradient), geometry, bytes_of(c.call.dtype)))
      return found;
  }
  return std::nullopt;
}

Exclusions exclusions_of(const Contract& stated, const Contract& found) {
  Exclusions excluded = attention::exclusions_of(forward_of(stated), forward_of(found));
  std::erase_if(excluded.limits, [](const std::string& limit) { return limit.starts_with("max_work"); });
  excluded.add_limit("max_work", found.max_work, INT64_MAX);
  Features lacking = kOfGradients - found.features;
  if (found.with_forward) lacking.set(Feature::strided_gradients, false);
  excluded.unclaimed.features = (excluded.unclaimed.features - kOnlyForward) | lacking;
  excluded.refused.features = excluded.refused.features - kOnlyForward;
  return excluded;
}

}  // namespace attnfuzz::backward
