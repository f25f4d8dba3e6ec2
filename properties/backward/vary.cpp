// Variants of a failing backward case, for the shrinker and for the searches for its boundary and its cause.
#include "properties/backward/draw.hpp"
#include "properties/backward/operation.hpp"

namespace attnfuzz::backward {
namespace {

/// Gives the case another forward call, and drops what that call does not allow.
Case with_call(Case c, Call call) {
  // Values that are made plain stay plain in dO too, whose probes may have missed the shorter rows.
  if (call.values == Values{} && c.call.values != Values{}) c.dout = {.broadcast = c.dout.broadcast};
  c.call = std::move(call);
  c.with_dlse = c.with_dlse && c.call.placement.with_lse;
  c.with_dmask = c.with_dmask && has_differentiable_mask(c.call);
  return c;
}

Case with_forward_case(const Case& c, const attnfuzz::Case& forward) {
  return with_call(c, forward.as<attention::Case>().calls.front());
}

void edit_forward(Case& c, const attention::CaseEdit& edit) {
  attention::Case forward{{c.call}};
  edit(forward);
  c = with_call(c, std::move(forward.calls.front()));
}

}  // namespace

void remove_feature(Case& c, Feature feature, const Contract& contract) {
  switch (feature) {
    case Feature::backward: return;
    case Feature::dlse: c.with_dlse = false; return;
    case Feature::dmask: c.with_dmask = false; return;
    case Feature::deterministic: c.deterministic = false; return;
    case Feature::broadcast_dout: c.dout.broadcast = {}; return;
    case Feature::strided_dout: c.layout(Gradient::dout) = {}; return;
    case Feature::strided_gradients: c.layouts = {c.layout(Gradient::dout)}; return;
    default:
      edit_forward(c, [&](attention::Case& forward) {
        attention::remove_feature(forward, feature, forward_of(contract));
      });
  }
}

std::vector<CaseEdit> simpler_cases(const Case& c, const Contract& contract) {
  std::vector<CaseEdit> edits{[](Case& d) { d = {d.call, {d.dout.pattern, d.dout.gain, d.dout.probes}}; }};
  for (const Feature feature : (features_used(c) & kOnlyInBackward).members())
    edits.emplace_back([=](Case& d) { remove_feature(d, feature, Contract{}); });
  for (attention::CaseEdit& edit : attention::simpler_cases({{c.call}}, forward_of(contract)))
    edits.emplace_back([kept = std::move(edit)](Case& d) { edit_forward(d, kept); });
  edits.emplace_back([](Case& d) { d.dout = {.gain = d.dout.gain, .broadcast = d.dout.broadcast}; });
  edits.emplace_back([](Case& d) { d.dout.gain = 1; });
  for (const int probe : c.dout.probes) edits.emplace_back([=](Case& d) { d.dout.probes = {probe}; });
  for (const Axis axis : c.dout.broadcast.members())
    edits.emplace_back([=](Case& d) { d.dout.broadcast.set(axis, false); });
  for (const Gradient gradient : every<Gradient>()) {
    edits.emplace_back([=](Case& d) { d.layout(gradient) = {}; });
    edits.emplace_back([=](Case& d) { d.layout(gradient).order.clear(); });
    edits.emplace_back([=](Case& d) { d.layout(gradient).offset = 0; });
    for (const Axis axis : every<Axis>())
      edits.emplace_back([=](Case& d) { d.layout(gradient).pad[axis] = 0; });
  }
  return edits;
}

std::vector<FurtherCase> further_cases(const Case& c, int index, const Contract& contract,
                                       const CanRun& can_run) {
  Case plain = c;
  plain.dout = {.broadcast = c.dout.broadcast};
  std::vector<FurtherCase> cases = attention::further_cases(
      {{c.call}}, index, forward_of(contract),
      [&](const attnfuzz::Case& forward) { return can_run(with_forward_case(plain, forward)); });
  for (FurtherCase& further : cases) further.c = with_forward_case(plain, further.c);
  return cases;
}

std::vector<Dimension> dimensions_of(const Case& c, int index, const Contract& contract) {
  std::vector<Dimension> dimensions = attention::dimensions_of({{c.call}}, index, forward_of(contract));
  for (Dimension& dimension : dimensions)
    dimension.at = [c, at = dimension.at](std::int64_t value) -> attnfuzz::Case {
      return with_forward_case(c, at(value));
    };
  return dimensions;
}

std::vector<attnfuzz::Case> revealing_values(const Case& c, int index) {
  std::vector<attnfuzz::Case> cases;
  const auto add = [&](Case changed, ValuePattern pattern) {
    // A dO that has one value in a row, or one row in all, keeps its own pattern.
    if (c.dout.broadcast.empty())
      changed.dout = {pattern, safe_gain(changed.call),
                      pattern == ValuePattern::probe ? std::vector{0} : std::vector<int>{}};
    cases.emplace_back(std::move(changed));
  };
  for (const ValuePattern pattern : {ValuePattern::stripes, ValuePattern::probe}) {
    Case combed = c;
    combed.call.values = {};
    set_comb_scores(combed.call, 1);
    add(std::move(combed), pattern);
  }
  for (const attnfuzz::Case& forward : attention::revealing_values(attention::Case{{c.call}}, index))
    add(with_forward_case(c, forward), ValuePattern::normal);
  return cases;
}

}  // namespace attnfuzz::backward
