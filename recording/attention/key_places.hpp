// Finds each request's keys in a cache, through whichever form of table the recording has.
#pragma once

#include "recording/attention/side.hpp"
#include "recording/attention/tensors_by_role.hpp"

namespace attnfuzz::recording {

/// Returns nothing for a packed K that has neither lengths nor offsets.
std::optional<Places> key_places(const TensorsByRole& tensors, const Side& side, Notes& notes);

}  // namespace attnfuzz::recording
