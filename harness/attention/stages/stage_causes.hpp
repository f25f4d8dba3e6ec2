// Looks for a mistake in a call's stages that reproduces a wrong output.
#pragma once

#include "harness/attention/observed.hpp"
#include "problem/result/cause.hpp"

namespace attnfuzz {

/// The first call is the failing one, and its output must be wrong. A cause must fit the others too.
std::vector<Cause> stage_causes(std::span<const ObservedCall* const> calls, int threads);

/// Whether the call's output and log-sum-exp pass, so that only its statistics of the keys can be wrong.
bool has_right_output(const ObservedCall& seen, int threads);
/// Explains such a call.
std::vector<Cause> statistics_causes(const ObservedCall& seen, int threads);

}  // namespace attnfuzz
