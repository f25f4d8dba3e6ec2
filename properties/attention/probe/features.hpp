#pragma once

#include <functional>

#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

/// Whether the subject takes the case without refusing it.
using Accepts = std::function<bool(const Case&)>;

/// Adds to `found` the `candidates` that the subject accepts, and the pairs of them that it accepts only
/// together or only apart. The types and sizes in `found` must already be known.
void probe_features(const Accepts& accepts, Features candidates, Contract& found);

}  // namespace attnfuzz::attention
