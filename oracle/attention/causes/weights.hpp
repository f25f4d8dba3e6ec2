// The weights that a kernel gave to keys, beside those that it should have given.
#pragma once

#include "oracle/attention/causes/judged_call.hpp"

namespace attnfuzz::oracle {

/// Of the scene's first wrong row: under `cause` if there is one, or else solved from the output, where the
/// request has few enough keys for that.
Weights inferred_weights(const JudgedCall& scene, const Hypothesis* cause);

/// Sets the explanation's `keys`, and its `weights` if the probes came back as weights. Each probe is the
/// scene's call with a V whose columns are not zero at one key at most.
void read_back(const JudgedCall& scene, std::span<const JudgedCall> probes, Explanation& explanation);

}  // namespace attnfuzz::oracle
