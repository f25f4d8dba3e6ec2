#pragma once

#include <vector>

#include "problem/attention/semantics.hpp"
#include "recording/io/array.hpp"

namespace attnfuzz::recording {

/// Returns metadata from which read_settings() recovers `semantics`. Sinks are saved as a tensor instead.
std::vector<Entry> metadata_of(const Semantics& semantics);

}  // namespace attnfuzz::recording
