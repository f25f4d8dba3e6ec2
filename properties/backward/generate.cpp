// The cases of a backward run: attention's directed, random, planned and serving calls, with gradients.
#include "properties/attention/generate/directed.hpp"
#include "properties/backward/draw.hpp"
#include "properties/backward/operation.hpp"

namespace attnfuzz::backward {
namespace {

/// The period is a prime, so that these passes are spread over the shards and the workers.
constexpr std::int64_t kTurnsPerLongSum = 43;

/// The oracle judges every element of every gradient, so large calls are smaller than in a forward run.
RunScale forward_scale(RunScale scale) {
  const std::int64_t divisor = scale.speed == Speed::gpu ? 8 * kWorkFactor : kWorkFactor;
  for (Budget* budget : {&scale.usual, &scale.rare}) {
    budget->work = std::max<std::int64_t>(std::min(budget->work / divisor, scale.most_work / kWorkFactor), 1);
    budget->elements /= scale.speed == Speed::gpu ? 2 * kWorkFactor : kWorkFactor / 2;
  }
  if (scale.most_work != INT64_MAX) scale.most_work /= kWorkFactor;
  return scale;
}

Call only_call(const attnfuzz::Case& c) { return c.as<attention::Case>().calls.front(); }

Case draw_any_case(Choices& choices, const Contract& contract, Size largest) {
  return {{draw_gradients(choices, contract,
                          attention::draw_small_call(choices, forward_of(contract), largest))}};
}

Case draw_repeated_case(Choices& choices, const Contract& contract, Size largest) {
  // The order of a sum can vary only if several blocks or heads add to it.
  const Features before = std::exchange(choices.forced, choices.forced | Features{Feature::gqa});
  Pass pass = draw_gradients(choices, contract, attention::draw_call(choices, forward_of(contract), largest));
  choices.forced = before;
  pass.deterministic = true;
  return {{pass}};
}

/// Each pass differs from the one before it either in one setting of its forward call, or in its gradients.
Case draw_pass_after_pass(Choices& choices, const Contract& contract, Size largest) {
  const attention::Contract forward = forward_of(contract);
  Case c{{draw_gradients(choices, contract,
                         attention::draw_call(choices, forward, std::min(largest, Size::small)))}};
  for (int changes = contract.compiles() ? 1 : choices.between(1, 3); changes > 0; --changes) {
    const Pass& last = c.calls.back();
    Pass next = with_call(last, attention::next_call(choices, forward, largest, last.call));
    if (choices.one_in(2) || violation(contract, next)) {
      next = draw_gradients(choices, contract, last.call);
      next.call = last.call;
      next.dout.gain = std::min(next.dout.gain, safe_gain(last.call));
    }
    c.calls.push_back(std::move(next));
  }
  return c;
}

/// The forward feature without which a feature of the gradients has no meaning.
std::optional<Feature> forward_need(Feature feature) {
  if (feature == Feature::dlse) return Feature::lse;
  return feature == Feature::dmask ? std::optional(Feature::additive_mask) : std::nullopt;
}

}  // namespace

std::vector<Property> properties_of(Operation /*operation*/) {
  return {
      PropertyOf<Operation>{
          "gradients-match", "every gradient is within the bound of the exact one", 16, {}, draw_any_case},
      PropertyOf<Operation>{"gradients-repeat",
                            "a deterministic backward pass gives the same bits on every run",
                            1,
                            {Feature::deterministic},
                            draw_repeated_case},
      PropertyOf<Operation>{
          "pass-after-pass",
          "gradients are right after a pass that differs in one setting (this catches stale caches)",
          2,
          {},
          draw_pass_after_pass}};
}

Pass directed_case(const Contract& contract, Feature feature) {
  const attention::Contract forward = forward_of(contract);
  const std::optional<Feature> of_call = kOnlyInBackward.has(feature) ? forward_need(feature) : feature;
  Pass c{of_call ? attention::directed_case(forward, *of_call).calls.front()
                 : attention::plain_call(forward)};
  c.with_dlse = feature == Feature::dlse;
  c.with_dmask = feature == Feature::dmask && has_differentiable_mask(c.call);
  c.deterministic = feature == Feature::deterministic;
  if (feature == Feature::broadcast_dout) c.dout.broadcast = {Axis::token, Axis::head};
  const auto pad_rows = [&](Gradient gradient) {
    const int unit = std::max(contract.alignment / bytes_of(c.call.dtype), 1);
    const std::vector<Axis> axes = axes_of(c, gradient);
    const Axis axis = axes[axes.size() - 2];
    c.layout(gradient).pad[axis] = std::int64_t{2} * unit - geometry_of(c, gradient).strides[axis] % unit;
  };
  for (const Gradient gradient : every<Gradient>()) {
    if (feature == (gradient == Gradient::dout ? Feature::strided_dout : Feature::strided_gradients))
      pad_rows(gradient);
  }
  return c;
}

std::vector<DirectedCase> directed_cases(const Contract& contract) {
  std::vector<DirectedCase> cases{{Case{{directed_case(contract, Feature::backward)}}, {Feature::backward}}};
  for (const Feature feature : (contract.features - Features{Feature::backward}).members())
    cases.push_back({Case{{directed_case(contract, feature)}}, {feature}});
  return cases;
}

DrawnCase draw_turn(const Contract& contract, const Turn& turn) {
  const RunScale scale = forward_scale(turn.scale);
  std::optional<DrawnCase> by_property;
  const auto draw_forward = [&]() -> DrawnCase {
    by_property = turn.draw_any();
    return {by_property->property, forward_of(by_property->c.as<Case>())};
  };
  DrawnCase drawn = attention::draw_turn(forward_of(contract),
                                         {turn.seed, turn.number, turn.choices, scale, turn.plan, turn.main,
                                          turn.is_first_round, draw_forward, turn.sweep_length});
  if (!drawn.is_large && turn.main != nullptr && !turn.scale.like.has_value() &&
      (turn.number + 1) % kTurnsPerLongSum == 0) {
    if (auto pass = draw_long_sums(turn.choices, contract, turn.seed, turn.number / kTurnsPerLongSum)) {
      const Case c{{*std::move(pass)}};
      if (is_valid(c) && !violation(contract, c) && work_of(c) <= contract.max_work) return {turn.main, c};
    }
  }
  // A planned case already has its gradients.
  if (std::holds_alternative<Case>(drawn.c.body)) return drawn;
  if (by_property && drawn.c == forward_of(by_property->c.as<Case>())) return *std::move(by_property);
  drawn.c = Case{{draw_gradients(turn.choices, contract, only_call(drawn.c))}};
  return drawn;
}

TurnPlace turn_place(const Contract& contract, const RunScale& scale, std::int64_t turn, bool has_main) {
  return attention::turn_place(contract, scale, turn, has_main);
}

std::optional<PlanRules> plan_rules(const Contract& contract, const RunScale& scale) {
  const PlanRules forward = *attention::plan_rules(forward_of(contract), forward_scale(scale));
  const Features own = (contract.features & kOnlyInBackward) - kUnpairedFeatures;
  PlanRules rules = forward;
  for (const Feature feature : own.members()) rules.items = with_item(rules.items, item_of(feature));
  const auto split = [own](Items items) {
    Features forced;
    for (const Feature feature : own.members()) {
      forced.set(feature, std::erase(items, item_of(feature)) > 0);
      const std::optional<Feature> need = forward_need(feature);
      if (forced.has(feature) && need && std::ranges::count(items, item_of(*need)) == 0)
        items = with_item(items, item_of(*need));
    }
    return std::pair(items, forced);
  };
  rules.may_combine = [=](const Items& items) { return forward.may_combine(split(items).first); };
  rules.realise = [=](const Items& items, Choices& shared, Choices& choices) -> attnfuzz::Case {
    const auto [of_call, forced] = split(items);
    DerivedChoices flags(shared);
    Call call = only_call(forward.realise(of_call, shared, choices));
    choices.forced = forced;
    return Case{{draw_gradients(flags, choices, contract, std::move(call))}};
  };
  return rules;
}

std::optional<Case> thin_case(const Contract& contract, Choices& choices) {
  return Case{{draw_gradients(choices, contract, attention::draw_thin_call(choices, forward_of(contract)))}};
}

}  // namespace attnfuzz::backward
