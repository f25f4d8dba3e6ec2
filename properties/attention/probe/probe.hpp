#pragma once

#include <string_view>
#include <vector>

#include "harness/worker/worker.hpp"
#include "problem/contract.hpp"

namespace attnfuzz {

/// Ends the detail of an error that could be either a refusal or a mistake of the subject's.
inline constexpr std::string_view kMayBeRefusal = "; this may be meant as a refusal";

/// The subject's contract with nothing left unstated: small calls show what it refuses. Whatever it does not
/// refuse counts as supported, even if the answer is wrong. Throws an Error if the subject refuses
/// everything, refuses a call only sometimes, gives an error that may be a refusal, or takes its axes in
/// another order than its signature suggests.
///
/// `failed` receives the calls within that contract that the subject took and failed. A short run may never
/// draw their like, and must not pass over them.
Contract probe_contract(const Subject& subject, const WorkerSettings& settings,
                        std::vector<Case>* failed = nullptr);

/// The masks, score options and other usual features that were tried and refused. A slip in a kernel can pass
/// for a refusal, so a report names them.
Features refused_in_probing(const Contract& stated, const Contract& found);

}  // namespace attnfuzz
