// The multiprecision oracle.
#pragma once

#include <vector>

#include "oracle/answer.hpp"
#include "oracle/attention/inputs.hpp"

namespace attnfuzz::oracle {

/// One row in one head, worked out to 50 digits and then rounded to fp64. The answer points into `out`.
RowAnswer exact_row(const Problem& problem, const RowId& id, std::vector<Element>& out);

}  // namespace attnfuzz::oracle
