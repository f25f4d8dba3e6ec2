// Explicit masks, boolean or additive, as the oracle's bias.
#pragma once

#include <vector>

#include "oracle/attention/inputs.hpp"
#include "recording/attention/arrangement.hpp"

namespace attnfuzz::recording {

/// Models hide keys with -10,000, -1e9 or a type's lowest number as often as with minus infinity.
inline constexpr float kHidden = -9984;

/// Throws an Error unless the array broadcasts to [batch, heads, rows, keys].
Grid mask_grid(const Array& mask, const Arrangement& call);

/// Whether the call's mask is floating, but has ones and perhaps zeros and nothing else.
bool may_choose_keys(const Arrangement& call);

/// The sum of the call's masks, for each request. `kept` gets what the views point into.
std::vector<TensorView> bias_views(const Arrangement& call, const Settings& settings,
                                   std::vector<Bytes>& kept, Notes& notes);

/// In how many heads the request's bias hides all the keys that the row would see.
int heads_masked_out(const Semantics& semantics, const oracle::RequestInputs& request, std::int64_t row);

/// Whether the mask hides the row's own key.
bool is_padding(const Semantics& semantics, const oracle::RequestInputs& request, std::int64_t row);

}  // namespace attnfuzz::recording
