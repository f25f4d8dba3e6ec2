#pragma once

#include "attnfuzz/kernels/planner.hpp"

namespace attnfuzz::kernels::planning {

/// How many requests at the front of a valid schedule are decodes. In the plain mode it looks no further, and
/// with short extends as decodes it reads only `scheduled`.
std::size_t leading_decodes(const Schedule& schedule, const SplitRules& rules);

}  // namespace attnfuzz::kernels::planning
