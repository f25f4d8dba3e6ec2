#pragma once

#include "problem/contract.hpp"

namespace attnfuzz {

/// What a subject that merges has, unless its contract lists it under "without".
inline constexpr Features kExpectedOfMerges{Feature::one_empty, Feature::both_empty, Feature::empty_batch,
                                            Feature::strides, Feature::stream};

/// What violation() says where the case is a merge, or the subject merges.
std::optional<std::string> merge_violation(const Contract& contract, const Case& c);

}  // namespace attnfuzz
