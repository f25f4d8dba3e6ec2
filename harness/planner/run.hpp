#pragma once

#include <attnfuzz/subject.h>

#include "harness/memory/buffer.hpp"
#include "problem/planner/case.hpp"

namespace attnfuzz {

/// Has a planner split the batch, with each array ending at unmapped memory. The arena must be the CPU's.
/// Throws a SubjectFault if it does not answer, or changes the batch.
SplitPlan call_planner(const AttnfuzzSubject& subject, const SplitCase& c, Arena& arena);

}  // namespace attnfuzz
