// Merge cases: drawn, directed and simplified.
#pragma once

#include <vector>

#include "problem/contract.hpp"
#include "properties/attention/generate/draw.hpp"

namespace attnfuzz {

/// Valid, and inside the contract, like the next.
MergeCase draw_merge(Choices& choices, const Contract& contract, Size largest);

/// One for each feature and type of the contract, each kind of log-sum-exp, and each count past a limit of
/// grids.
std::vector<MergeCase> directed_merges(const Contract& contract);

void remove_feature(MergeCase& c, Feature feature);

/// Boldest first. Some may be unchanged, invalid or outside the contract.
std::vector<MergeCase> simpler_merges(const MergeCase& c, const Contract& contract);

/// Larger cases with the same features, which tell apart the causes that fit a small one. Some may be invalid
/// or outside the contract.
std::vector<MergeCase> merges_like(const MergeCase& c, const Contract& contract);

}  // namespace attnfuzz
