// Draws the parts of a call of the delta rule. Whatever these return is valid, and inside the contract.
#pragma once

#include "properties/choices.hpp"
#include "properties/delta/edits.hpp"

namespace attnfuzz::delta {

/// Whether a call uses a feature that the contract may demand or lack, and that otherwise one in `n` have.
bool uses(Choices& choices, const Contract& contract, Feature feature, int n);
/// The same for a feature that one in `n` lack.
bool mostly_uses(Choices& choices, const Contract& contract, Feature feature, int n);

/// Returns the model in Choices::configuration, if there is one.
Model draw_model(Choices& choices, const Contract& contract, Size largest);
Values draw_values(Choices& choices, const Contract& contract, const Rule& rule);

/// Draws a call's model, values and way of passing states. It has no sequences yet. `needed` are features
/// among packed, initial_state and final_state that it must have.
Call draw_outline(Choices& choices, const Contract& contract, Size largest, Features needed = {});

/// The tokens that a call of this size may have in all.
int token_budget(const Call& call, const Contract& contract, Size largest);
/// Draws a length that is often short, or next to a multiple of a chunk size.
int draw_length(Choices& choices, int most);
/// Draws the lengths of at least `fewest` sequences, if the contract allows that many.
std::vector<int> draw_lengths(Choices& choices, const Contract& contract, const Call& call, Size largest,
                              int fewest = 1);

/// Shuffles the slots of a pool, and draws which sequences are new or padding, and their accepted counts.
void draw_states(Choices& choices, const Contract& contract, Call& call);
void draw_placement(Choices& choices, const Contract& contract, Call& call);

Call draw_call(Choices& choices, const Contract& contract, Size largest);

}  // namespace attnfuzz::delta
