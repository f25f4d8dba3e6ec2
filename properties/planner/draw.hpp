// Generating and simplifying split cases.
#pragma once

#include <vector>

#include "problem/planner/case.hpp"
#include "properties/choices.hpp"

namespace attnfuzz {

/// Always valid, mostly small, and drawn towards the edges of the rules.
SplitCase draw_split(Choices& choices);

/// Valid cases that are each one step simpler, the boldest first. Any chain of such steps ends.
std::vector<SplitCase> simpler_splits(const SplitCase& c);

}  // namespace attnfuzz
