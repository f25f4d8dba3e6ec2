// Recovers the softmax weights that a kernel used, to show them beside the correct ones.
#pragma once

#include "oracle/attention/causes/judged_call.hpp"

namespace attnfuzz::oracle {

/// Returns the weights of the call's first wrong row. They are computed under `cause` if it is not null.
/// Otherwise they are solved from the output, if the request has few enough keys.
Weights inferred_weights(const JudgedCall& call, const Hypothesis* cause);

/// Sets the explanation's `keys`, and its `weights` if the probes' outputs are valid weights. Each probe
/// repeats the call with a V in which every column is nonzero for at most one key.
void read_back(const JudgedCall& call, std::span<const JudgedCall> probes, Explanation& explanation);

}  // namespace attnfuzz::oracle
