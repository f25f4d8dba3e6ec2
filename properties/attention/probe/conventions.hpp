// Finds the conventions that a function's parameter names leave open.
#pragma once

#include "harness/worker/worker.hpp"
#include "problem/attention/contract.hpp"
#include "properties/probing.hpp"

namespace attnfuzz::attention {

/// Returns the subject's contract with its guesses about the form, the cache and an unasked causal mask
/// settled, and adds a remark that states them. Throws an Error if no order of axes gives a right result.
Contract with_found_conventions(const Subject& subject, const WorkerSettings& settings, ProbingNotes& notes);

/// Runs a call that the subject may not be meant for, and with which it may write past buffers of its own. So
/// the worker's death counts as a crash if it recurs in a fresh worker, and a failure is not left to linger.
Outcome run_warily(Worker& worker, const Case& c, double patience = 1);

}  // namespace attnfuzz::attention
