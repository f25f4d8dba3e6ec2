#pragma once

#include <functional>

#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

/// Whether the subject takes the case without refusing it.
using Accepts = std::function<bool(const Case&)>;

/// Adds to a contract, whose types and sizes are known, those of `candidates` that the subject takes, and the
/// pairs of them that it takes only together or only apart.
void probe_features(const Accepts& accepts, Features candidates, Contract& found);

}  // namespace attnfuzz::attention
