// The multiprecision oracle.
#pragma once

#include <vector>

#include "oracle/answer.hpp"
#include "oracle/attention/inputs.hpp"

namespace attnfuzz::oracle {

/// Computes one row in one head to 50 digits, and rounds it to fp64. The answer points into `out`.
RowAnswer exact_row(const Problem& problem, const RowId& id, std::vector<Element>& out);

}  // namespace attnfuzz::oracle
