// The oracle's search for a cause sees a call only after its lists, scales and rotation have been applied. A
// mistake in one of those is found by reading the recording again as a kernel with that mistake would.
#pragma once

#include <vector>

#include "recording/attention/arrangement.hpp"

namespace attnfuzz::recording {

/// Returns a copy of the call for each mistake that could change its output. Arrangement::mistake names it.
std::vector<Arrangement> suspects_in(const Arrangement& call);

}  // namespace attnfuzz::recording
