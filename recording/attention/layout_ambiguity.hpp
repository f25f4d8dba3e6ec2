// Chooses the layout. A right kernel would fail under the wrong layout, and a kernel that mistook the layout
// would pass under whichever one its output fits. So the layout is inferred from shapes and names only. If
// the output fits another layout much better, the user is asked.
#pragma once

#include "recording/attention/arrangement.hpp"

namespace attnfuzz::recording {

/// Returns the likeliest arrangement of the call, and may set `settings.layout` to match it. If the layout is
/// in doubt, it throws an Error that names the flag to use.
Arrangement choose_arrangement(const Archive& archive, const Flags& flags, Settings& settings, Notes& notes);

}  // namespace attnfuzz::recording
