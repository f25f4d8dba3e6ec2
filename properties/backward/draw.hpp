// Adds gradients to a forward call.
#pragma once

#include "problem/backward/contract.hpp"
#include "properties/choices.hpp"

namespace attnfuzz::backward {

/// `flags` decides what a just-in-time compiler would specialise on, and `choices` the rest. The case uses
/// the forced features of `choices` wherever it can.
Pass draw_gradients(Choices& flags, Choices& choices, const Contract& contract, Call call);
/// The same with the flags from `choices`, or, for a subject that compiles, from the call's configuration.
Pass draw_gradients(Choices& choices, const Contract& contract, Call call);

/// Draws pass `number` of those in which a gradient sums very many rows. The kinds take turns. Returns
/// nothing if the contract does not allow the kind.
std::optional<Pass> draw_long_sums(Choices& choices, const Contract& contract, std::uint64_t seed,
                                   std::int64_t number);

/// Scores whose gradients can be read from dQ and dK. `spread` is their standard deviation.
void set_comb_scores(Call& call, double spread);
/// A gain for dO that keeps dS clear of both ends of fp16's range.
float safe_gain(const Call& call);

}  // namespace attnfuzz::backward
