// Finds what sets apart the rows whose output is NaN, infinite or unwritten.
#pragma once

#include <string>
#include <vector>

#include "oracle/attention/causes/judged_call.hpp"

namespace attnfuzz::oracle {

/// The first call is the failing one, and the others supply more rows to compare. Returns a sentence for each
/// trait that all such rows have and the correct rows lack.
std::vector<std::string> traits_of_non_finite_rows(std::span<const JudgedCall> calls);

}  // namespace attnfuzz::oracle
