// The shrinker's steps that give a call fewer requests, heads, rows or keys.
#pragma once

#include "properties/attention/shrink/simpler_placement.hpp"

namespace attnfuzz::attention {

/// Returns values in [low, value): the smallest few, powers of two, and values ever closer to `value`. Long
/// lengths are slow to try, so of those the powers of two, where kernels have their thresholds, come first.
std::vector<int> smaller(int value, int low);

// `last_resorts` gets the edits that are slow to run and unlikely to keep the failure.
void drop_requests(const Call& call, Edits& likely, Edits& last_resorts);
void fewer_heads(const Call& call, const Contract& contract, Edits& edits);
void shorter_requests(const Call& call, const Contract& contract, Edits& likely, Edits& last_resorts);

}  // namespace attnfuzz::attention
