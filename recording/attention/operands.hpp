// Q, K and V from arrays that hold more than one of them, or only a part of one.
#pragma once

#include "recording/roles.hpp"

namespace attnfuzz::recording {

/// Parts a fused cache, joins the two parts of MLA, finds V in K, and reads the older vLLM's cache. The cast
/// must have its outputs, and a Q and K in some form. It has no V afterwards if none was found.
void assemble_operands(TensorsByRole& cast, const Settings& settings, Notes& notes);

}  // namespace attnfuzz::recording
