#include "properties/attention/generate/engine.hpp"
#include "properties/attention/generate/row_slices.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {
namespace {

Case draw_serving_engine(Choices& choices, const Contract& contract, Size largest) {
  Engine engine(choices, contract);
  const int steps = choices.between(2, largest == Size::tiny ? 3 : 10);
  Case c;
  for (int actions = 0; c.calls.empty() || (std::ssize(c.calls) < steps && actions < 20 * steps); ++actions) {
    const EngineAction action = engine.draw_action(choices);
    if (action.kind == EngineAction::Kind::execute) c.calls.push_back(engine.next_call());
    engine.apply(action);
  }
  return c;
}

}  // namespace

extern const Property kServingEngine{
    "serving-engine",
    "every step is right as sequences are admitted, drafted, forked and freed",
    1,
    {Feature::causal, Feature::shared_pages},
    draw_serving_engine,
    [](const Contract& contract) {
      return allows_bottom_right(contract) && contract.form == Form::thd &&
             !contract.has_length_multiples() &&
             EnumSet<LengthRule>{LengthRule::q_within_kv, LengthRule::some_request}.has_all(contract.lengths);
    }};

}  // namespace attnfuzz::attention
