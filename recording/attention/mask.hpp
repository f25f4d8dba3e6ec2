// Turns explicit masks, boolean or additive, into the oracle's bias.
#pragma once

#include <vector>

#include "oracle/attention/inputs.hpp"
#include "recording/attention/arrangement.hpp"
#include "recording/numbers.hpp"

namespace attnfuzz::recording {

/// Returns a place for each batch entry that the mask stores, with all its rows.
Places entries_of_mask(const Grid& mask);

struct Truths {
  bool ones = false;
  bool zeros = false;
};
/// Finds whether the mask has ones and whether it has zeros. Both are false if it has any other number.
Truths truths_in(const Grid& mask);

/// Returns what a mask's entry adds to the score. `truth` says what a one does, and is unset for an additive
/// mask. `advice` ends the message for a boolean mask with an entry other than 0 or 1.
float score_term(double entry, std::optional<MaskTrue> truth, const Array& mask, const char* advice);

/// Throws an Error unless the array broadcasts to [batch, heads, rows, keys].
Grid mask_grid(const Array& mask, const Arrangement& call);

/// Whether the call's floating-point mask may be meant as boolean: it has ones, and otherwise only zeros.
bool may_choose_keys(const Arrangement& call);

/// Returns the sum of the call's masks for each request. The memory behind the views is added to `kept`.
std::vector<TensorView> bias_views(const Arrangement& call, const Settings& settings,
                                   std::vector<Bytes>& kept, Notes& notes);

/// Counts the heads in which the request's bias hides every key that the row would otherwise see.
int heads_masked_out(const Semantics& semantics, const oracle::RequestInputs& request, std::int64_t row);

/// Whether the mask hides the row's own key.
bool is_padding(const Semantics& semantics, const oracle::RequestInputs& request, std::int64_t row);

}  // namespace attnfuzz::recording
