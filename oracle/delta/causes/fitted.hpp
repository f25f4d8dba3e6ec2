// The causes that no fixed list can hold, because they have numbers to fit or make errors of rounding. Each
// function adds at most one hypothesis to the explanation. The failing call must have a wrong head.
#pragma once

#include "oracle/delta/causes/seen.hpp"
#include "problem/result/cause.hpp"

namespace attnfuzz::oracle::linear {

/// The L2 norm has another epsilon.
void find_norm_epsilon(SeenCalls calls, Explanation& explanation);
/// The L2 norm is computed in Q's type.
void find_narrow_norm(SeenCalls calls, Explanation& explanation);
/// The state is rounded to 16 bits, either when it is stored or all along.
void find_narrow_state(SeenCalls calls, Explanation& explanation);
/// Sequences that should start from zeros start from some other state.
void find_unknown_start(SeenCalls calls, Explanation& explanation);

}  // namespace attnfuzz::oracle::linear
