// Cuts a causal call into calls for some of its rows. Each row keeps its position, and so its exact answer.
#pragma once

#include <functional>

#include "problem/attention/contract.hpp"
#include "properties/attention/generate/draw.hpp"

namespace attnfuzz::attention {

/// Cutting off rows keeps the positions of the other rows only under bottom-right alignment.
inline bool allows_bottom_right(const Contract& contract) {
  return !contract.always.has(Feature::top_left) && !contract.lengths.has(LengthRule::q_equals_kv);
}

/// Narrows the contract to causal calls, aligned bottom-right, in which every row has its own key.
Contract causal_part(const Contract& contract);
Call draw_causal_call(Choices& choices, const Contract& contract, Size largest);

struct Rows {
  int begin = 0;
  int end = 0;
};

/// Appends a call for the rows that `rows_of` gives each request of the case's first call, unless there are
/// none. Rows outside a request are ignored.
void add_piece(Case& c, const Contract& contract, const std::function<Rows(const Request&)>& rows_of);

}  // namespace attnfuzz::attention
