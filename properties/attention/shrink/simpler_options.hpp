// The shrinker's steps that keep a call's sizes and features, and simplify its numbers.
#pragma once

#include "properties/attention/shrink/simpler_placement.hpp"

namespace attnfuzz::attention {

void simpler_options(const Call& call, const Contract& contract, Edits& edits);
void simpler_fp8(const Call& call, Edits& edits);
void simpler_values(const Call& call, Edits& edits);
void simpler_mask(const Call& call, Edits& edits);

}  // namespace attnfuzz::attention
