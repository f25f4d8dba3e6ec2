#pragma once

#include "harness/worker.hpp"
#include "problem/contract.hpp"

namespace attnfuzz {

/// The subject's contract with nothing left unstated: small calls show what it refuses. Whatever it does not
/// refuse counts as supported, even if the answer is wrong. Throws an Error if it refuses everything.
Contract probe_contract(const Subject& subject, const WorkerSettings& settings);

}  // namespace attnfuzz
