// Draws a call's lists of keys, scaled cache, rotary and cache rows, and keeps them inside a contract.
// Nothing here consumes a choice unless the contract has its feature.
#pragma once

#include "problem/attention/contract.hpp"
#include "properties/choices.hpp"

namespace attnfuzz::attention {

/// The call must have its shape and its options.
void draw_stages(Choices& choices, const Contract& contract, Call& call);
/// Draws new entries for the lists that the call has.
void draw_list_entries(Choices& choices, const Contract& contract, Call& call);
/// Draws cache_batch_idx and cache_leftpad.
void draw_cache_rows(Choices& choices, const Contract& contract, Call& call);

/// Adds one of kStageFeatures in the form that shows a wrong treatment of it.
void add_stage(const Contract& contract, Feature feature, Call& call);
/// Adds the stages that the contract requires, and resolves their conflicts with other features and with the
/// call's sizes.
void conform_stages(Call& call, const Contract& contract);

}  // namespace attnfuzz::attention
