// Generators of large calls. docs/reference/generated-cases.md describes the kinds.
#pragma once

#include "properties/attention/large/models.hpp"
#include "properties/choices.hpp"
#include "properties/covering_plan.hpp"
#include "properties/run_scale.hpp"

namespace attnfuzz::attention {

/// Draws a call in which one count exceeds the limit of a narrow integer or of a grid. The kinds take turns.
Call draw_extreme_call(Choices& choices, Contract contract, std::int64_t number);
bool allows_many_rows_for_few_keys(const Contract& contract);
/// Draws the rest of such a call once it has its shape, and then clears the forced features of `choices`.
void finish_extreme_call(Choices& choices, Contract contract, bool has_more_rows_than_keys, Call& call);

/// Draws a small call in which one axis of one tensor has far offsets. The axes take turns. Returns nothing
/// if the contract does not allow the call.
std::optional<Call> draw_far_axis_call(Choices& choices, const Contract& contract, std::uint64_t seed,
                                       std::int64_t number);

/// The number of pairs of a scaled format and a shape of heads that the contract allows.
std::int64_t sweep_length(const Contract& contract);
/// Draws the calls for one of those pairs. Returns nothing if the contract or the budget allows none.
std::optional<Case> draw_format_sweep(Choices& choices, const Contract& contract, const Budget& budget,
                                      std::uint64_t seed, std::int64_t number);

/// The consecutive large calls of one kind that share a configuration, for a subject that compiles.
inline int calls_per_configuration(const Contract& contract) {
  return (contract.cases_per_configuration + 3) / 4;
}

/// Draws call `number` of a run's serving calls, which cross real models with phases and lengths.
Call draw_serving_call(Choices& choices, const Contract& contract, const RunScale& scale, std::uint64_t seed,
                       std::int64_t number);
/// Draws a serving call in which decodes and prompts share a batch.
Call draw_mixed_serving_call(Choices& choices, const Contract& contract, const Budget& budget);
/// Draws a small call of one of the model's layers, as tensor parallelism may cut it.
Call draw_small_serving_call(Choices& choices, const Contract& contract, std::span<const Model> layers);

/// Returns the rules for planning calls that have given features and size classes.
std::optional<PlanRules> plan_rules(const Contract& contract, const RunScale& scale);

}  // namespace attnfuzz::attention
