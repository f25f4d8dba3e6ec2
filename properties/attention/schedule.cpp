// Decides which kind of case each turn of a run gets.
#include <algorithm>
#include <ranges>

#include "properties/attention/large/large_calls.hpp"
#include "properties/attention/operation.hpp"
#include "properties/case_gen.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {
namespace {

/// The periods are primes, so that each kind of case is spread over the shards and the workers.
constexpr std::int64_t kRandomTurnsPerExtreme = 47;
/// A default run has time for each far axis once. Later, these calls become rarer.
constexpr std::int64_t kEarlyRandomTurns = 400;
constexpr std::int64_t kEarlyTurnsPerFarAxis = 19;
constexpr std::int64_t kLaterTurnsPerFarAxis = 131;
/// The sweep over scaled formats starts after the first round. It goes more slowly if the subject compiles.
constexpr std::int64_t kFirstSweepTurn = 24;
constexpr std::int64_t kTurnsPerSweptFormat = 5;
constexpr std::int64_t kTurnsPerCompiledFormat = 29;

/// From turn `first` on, `large` of every `period` turns get a large call.
struct Stage {
  std::int64_t first;
  std::int64_t period;
  std::int64_t large;
};
// Small cases find most faults, so they go first. Once the plan is done, they take most of the turns again.
constexpr std::array kStages{Stage{96, 7, 3}, Stage{10'000, 23, 1}};
constexpr std::array kSlowStages{Stage{96, 11, 2}, Stage{10'000, 47, 1}};
constexpr std::array kLikeStages{Stage{16, 7, 4}, Stage{10'000, 23, 1}};
constexpr std::array kSlowLikeStages{Stage{16, 11, 2}, Stage{10'000, 47, 1}};

std::int64_t large_turns_before(const RunScale& scale, std::int64_t turn) {
  const auto& stages = scale.like.has_value() ? (scale.is_slow ? kSlowLikeStages : kLikeStages)
                                              : (scale.is_slow ? kSlowStages : kStages);
  std::int64_t count = 0;
  for (const Stage& stage : std::views::reverse(stages)) {
    const std::int64_t turns = std::max<std::int64_t>(turn - stage.first, 0);
    count += turns / stage.period * stage.large + turns % stage.period * stage.large / stage.period;
    turn -= turns;
  }
  return count;
}

struct TurnKind {
  enum class Kind { random, planned, serving };

  TurnKind(const RunScale& scale, std::int64_t turn, bool has_main) {
    const std::int64_t large = has_main ? large_turns_before(scale, turn) : 0;
    // A slow device has few large turns, and the plan needs most of them to cover every pair.
    const std::int64_t per_serving = scale.like.has_value() ? 1 : scale.is_slow ? 4 : 2;
    const std::int64_t serving = large / per_serving;
    planned_before = large - serving;
    number = turn - large;
    if (!has_main || large_turns_before(scale, turn + 1) == large) return;
    kind = (large + 1) % per_serving == 0 ? Kind::serving : Kind::planned;
    number = kind == Kind::serving ? serving : planned_before;
  }

  Kind kind = Kind::random;
  std::int64_t number;  ///< It counts the earlier turns of the same kind.
  std::int64_t planned_before;
};

Call draw_model(Contract contract, const Turn& turn, std::int64_t number) {
  // A stride that gives far offsets with the model's lengths could exceed the span limit with other lengths.
  contract.features = contract.features - Features{Feature::far_offsets, Feature::empty_batch};
  RandomChoices choices(random_for(turn.seed, ~static_cast<std::uint64_t>(number)));
  const auto* layers = std::any_cast<std::vector<Model>>(&turn.scale.like);
  return layers != nullptr ? draw_small_serving_call(choices, contract, *layers)
                           : draw_call(choices, contract, Size::small);
}

/// Returns a case if the turn belongs to the sweep over formats, to the extremes or to the far axes.
std::optional<Case> draw_special_turn(const Contract& contract, const Turn& turn, std::int64_t number) {
  const std::int64_t per_format = contract.compiles() ? kTurnsPerCompiledFormat : kTurnsPerSweptFormat;
  const std::int64_t since_first = number - kFirstSweepTurn;
  const std::int64_t swept =
      std::min(ceil_div(std::max<std::int64_t>(since_first, 0), per_format), turn.sweep_length);
  if (since_first == swept * per_format && swept < turn.sweep_length)
    return draw_format_sweep(turn.choices, contract, turn.scale.usual, turn.seed, swept);
  number -= swept;
  if ((number + 1) % kRandomTurnsPerExtreme == 0)
    return Case{{draw_extreme_call(turn.choices, contract, number / kRandomTurnsPerExtreme)}};
  const std::int64_t period = number < kEarlyRandomTurns ? kEarlyTurnsPerFarAxis : kLaterTurnsPerFarAxis;
  if ((number + 1) % period != 0) return std::nullopt;
  auto call = draw_far_axis_call(turn.choices, contract, turn.seed, number / period);
  return call ? std::optional(Case{{*std::move(call)}}) : std::nullopt;
}

DrawnCase draw_random_turn(const Contract& contract, const Turn& turn, std::int64_t number) {
  Choices& choices = turn.choices;
  const bool is_like = turn.scale.like.has_value();
  if (turn.main != nullptr && !is_like) {
    if (auto special = draw_special_turn(contract, turn, number)) return {turn.main, *std::move(special)};
  }
  if (!contract.compiles() && !is_like) return turn.draw_any();

  const Call model = draw_model(contract, turn, configuration_number(number, contract));
  choices.model = &model;
  DrawnCase drawn = turn.draw_any();
  const std::vector<Call>& calls = drawn.c.as<Case>().calls;
  // A property that changes the configuration costs a compilation, so the main one takes most of its turns.
  const auto departs = [&](const Call& call) { return configuration_of(call) != configuration_of(model); };
  const auto has_other_heads = [&](const Call& call) { return call.heads != model.heads; };
  if (turn.main != nullptr && drawn.property != turn.main &&
      ((is_like && std::ranges::any_of(calls, has_other_heads)) ||
       (contract.compiles() && !turn.is_first_round && std::ranges::any_of(calls, departs) &&
        !choices.one_in(4))))
    drawn = {turn.main, Case{{draw_small_call(choices, contract, Size::medium)}}};
  choices.model = nullptr;
  return drawn;
}

}  // namespace

TurnPlace turn_place(const Contract& contract, const RunScale& scale, std::int64_t turn, bool has_main) {
  // The offsets keep the three kinds from all starting on the same worker.
  const TurnKind own(scale, turn, has_main);
  const std::int64_t offset = own.kind == TurnKind::Kind::planned ? 5 : 10;
  return {own.kind == TurnKind::Kind::random ? configuration_number(own.number, contract)
                                             : offset + own.number / calls_per_configuration(contract),
          own.planned_before};
}

DrawnCase draw_turn(const Contract& contract, const Turn& turn) {
  const TurnKind own(turn.scale, turn.number, turn.main != nullptr);
  if (own.kind == TurnKind::Kind::random) return draw_random_turn(contract, turn, own.number);
  if (own.kind == TurnKind::Kind::planned)
    return {.property = turn.main, .c = turn.plan->at(own.number), .is_large = true};
  return {.property = turn.main,
          .c = Case{{draw_serving_call(turn.choices, contract, turn.scale, turn.seed, own.number)}},
          .is_large = true};
}

}  // namespace attnfuzz::attention
