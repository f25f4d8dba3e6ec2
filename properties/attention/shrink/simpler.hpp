// The one shrinker: the cases that are a step simpler than a given one.
#pragma once

#include <functional>
#include <vector>

#include "problem/case.hpp"
#include "problem/contract.hpp"

namespace attnfuzz {

using CaseEdit = std::function<void(Case&)>;

/// Boldest first. An edit may leave the case unchanged, invalid or outside the contract; the caller skips
/// those.
std::vector<CaseEdit> simplifications(const Case& c, const Contract& contract);

}  // namespace attnfuzz
