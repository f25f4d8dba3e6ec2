// Edits of a call's lists of keys, scaled cache, rotary and cache rows.
#pragma once

#include "properties/attention/shrink/simpler_placement.hpp"

namespace attnfuzz::attention {

/// FlashAttention takes rotary sizes that are multiples of this, so generated ones are.
inline constexpr int kRotaryStep = 16;

/// Does nothing for a feature outside kStageFeatures.
void remove_stage(Call& call, Feature feature);
/// Removes the stages that no longer fit the call, and the layouts that its scaled cache cannot have.
void repair_stages(Call& call);
void simpler_stages(const Call& call, const Contract& contract, Edits& edits);

}  // namespace attnfuzz::attention
