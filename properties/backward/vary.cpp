// Variants of a failing backward case, for the shrinker and for the searches for its boundary and its cause.
#include "properties/backward/draw.hpp"
#include "properties/backward/operation.hpp"

namespace attnfuzz::backward {
namespace {

using PassEdit = std::function<void(Pass&)>;

/// `forward` must have a call for each pass.
Case with_calls(Case c, const attnfuzz::Case& forward) {
  for (std::size_t i = 0; i < c.calls.size(); ++i)
    c.calls[i] = with_call(c.calls[i], forward.as<attention::Case>().calls.at(i));
  return c;
}

void edit_forward(Pass& c, const attention::CaseEdit& edit) {
  attention::Case forward{{c.call}};
  edit(forward);
  c = with_call(c, std::move(forward.calls.front()));
}

/// Does nothing for a feature of the forward call.
void remove_own_feature(Pass& c, Feature feature) {
  if (feature == Feature::dlse) c.with_dlse = false;
  if (feature == Feature::dmask) c.with_dmask = false;
  if (feature == Feature::deterministic) c.deterministic = false;
  if (feature == Feature::broadcast_dout) c.dout.broadcast = {};
  if (feature == Feature::strided_dout) c.layout(Gradient::dout) = {};
  if (feature == Feature::strided_gradients) c.layouts = {c.layout(Gradient::dout)};
}

std::vector<PassEdit> simpler_passes(const Pass& c, const Contract& contract) {
  std::vector<PassEdit> edits{[](Pass& d) { d = {d.call, {d.dout.pattern, d.dout.gain, d.dout.probes}}; }};
  for (const Feature feature : (features_used(c) & kOnlyInBackward).members())
    edits.emplace_back([=](Pass& d) { remove_own_feature(d, feature); });
  for (attention::CaseEdit& edit : attention::simpler_cases({{c.call}}, forward_of(contract)))
    edits.emplace_back([kept = std::move(edit)](Pass& d) { edit_forward(d, kept); });
  edits.emplace_back([](Pass& d) { d.dout = {.gain = d.dout.gain, .broadcast = d.dout.broadcast}; });
  edits.emplace_back([](Pass& d) { d.dout.gain = 1; });
  for (const int probe : c.dout.probes) edits.emplace_back([=](Pass& d) { d.dout.probes = {probe}; });
  for (const Axis axis : c.dout.broadcast.members())
    edits.emplace_back([=](Pass& d) { d.dout.broadcast.set(axis, false); });
  for (const Gradient gradient : every<Gradient>()) {
    edits.emplace_back([=](Pass& d) { d.layout(gradient) = {}; });
    edits.emplace_back([=](Pass& d) { d.layout(gradient).order.clear(); });
    edits.emplace_back([=](Pass& d) { d.layout(gradient).offset = 0; });
    for (const Axis axis : every<Axis>())
      edits.emplace_back([=](Pass& d) { d.layout(gradient).pad[axis] = 0; });
  }
  return edits;
}

}  // namespace

Pass with_call(Pass c, Call call) {
  // Values that are made plain stay plain in dO too, whose probes may have missed the shorter rows.
  if (call.values == Values{} && c.call.values != Values{}) c.dout = {.broadcast = c.dout.broadcast};
  c.call = std::move(call);
  c.with_dlse = c.with_dlse && c.call.placement.with_lse;
  c.with_dmask = c.with_dmask && has_differentiable_mask(c.call);
  return c;
}

void remove_feature(Case& c, Feature feature, const Contract& contract) {
  attention::Case forward = forward_of(c);
  if (!kOnlyInBackward.has(feature)) attention::remove_feature(forward, feature, forward_of(contract));
  c = with_calls(c, forward);
  for (Pass& pass : c.calls) remove_own_feature(pass, feature);
}

std::vector<CaseEdit> simpler_cases(const Case& c, const Contract& contract) {
  std::vector<CaseEdit> edits;
  const auto count = std::ssize(c.calls);
  for (std::ptrdiff_t i = 0; count > 1 && i < count; ++i)
    edits.emplace_back([i](Case& d) { d.calls = {d.calls[i]}; });
  for (std::ptrdiff_t i = 0; count > 2 && i < count; ++i)
    edits.emplace_back([i](Case& d) { d.calls.erase(d.calls.begin() + i); });
  // Each edit is tried on all passes together, in case they must stay alike, and then on one at a time.
  std::vector<CaseEdit> singly;
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    for (const PassEdit& edit : simpler_passes(c.calls[i], contract)) {
      edits.emplace_back([edit](Case& d) { std::ranges::for_each(d.calls, edit); });
      if (count > 1) singly.emplace_back([edit, i](Case& d) { edit(d.calls[i]); });
    }
  }
  edits.insert(edits.end(), singly.begin(), singly.end());
  return edits;
}

std::vector<FurtherCase> further_cases(const Case& c, int index, const Contract& contract,
                                       const CanRun& can_run) {
  Case plain = c;
  plain.calls.at(index).dout = {.broadcast = c.calls.at(index).dout.broadcast};
  std::vector<FurtherCase> cases = attention::further_cases(
      forward_of(c), index, forward_of(contract),
      [&](const attnfuzz::Case& forward) { return can_run(with_calls(plain, forward)); });
  for (FurtherCase& further : cases) further.c = with_calls(plain, further.c);
  return cases;
}

std::vector<Dimension> dimensions_of(const Case& c, int index, const Contract& contract) {
  std::vector<Dimension> dimensions = attention::dimensions_of(forward_of(c), index, forward_of(contract));
  for (Dimension& dimension : dimensions)
    dimension.at = [c, at = dimension.at](std::int64_t value) -> attnfuzz::Case {
      return with_calls(c, at(value));
    };
  return dimensions;
}

std::vector<attnfuzz::Case> revealing_values(const Case& c, int index) {
  std::vector<attnfuzz::Case> cases;
  const auto add = [&](Case changed, ValuePattern pattern) {
    Pass& pass = changed.calls.at(index);
    // A dO that has one value in a row, or one row in all, keeps its own pattern.
    if (pass.dout.broadcast.empty())
      pass.dout = {pattern, safe_gain(pass.call),
                   pattern == ValuePattern::probe ? std::vector{0} : std::vector<int>{}};
    cases.emplace_back(std::move(changed));
  };
  for (const ValuePattern pattern : {ValuePattern::stripes, ValuePattern::probe}) {
    Case combed = c;
    Call& call = combed.calls.at(index).call;
    call.values = {};
    set_comb_scores(call, 1);
    add(std::move(combed), pattern);
  }
  for (const attnfuzz::Case& forward : attention::revealing_values(forward_of(c), index))
    add(with_calls(c, forward), ValuePattern::normal);
  return cases;
}

}  // namespace attnfuzz::backward
