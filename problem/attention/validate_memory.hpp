// Refuses a call whose pages or buffers are impossible or too large. Its sizes must already be valid.
#pragma once

#include "problem/attention/shapes.hpp"

namespace attnfuzz::attention {

/// Checks the page table, and the slots that new keys go to. `path` is that of the call.
void validate_pages(const Call& call, const std::string& path);

/// Checks the layouts of buffers that are large enough for `extents`. `path` is that of the placement.
void validate_buffers(const Call& call, const Extents& extents, const std::string& path);

}  // namespace attnfuzz::attention
