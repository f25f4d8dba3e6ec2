#pragma once

#include "attnfuzz/kernels/planner.hpp"

namespace attnfuzz::kernels::planning {

/// Counts the decodes at the front of a valid schedule. Unless rules.uniform is set, it stops reading at the
/// first other request. If short extends count as decodes, it reads only `scheduled`.
std::size_t leading_decodes(const Schedule& schedule, const SplitRules& rules);

}  // namespace attnfuzz::kernels::planning
