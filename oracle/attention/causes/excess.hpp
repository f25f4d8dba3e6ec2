// Explains an output that is within its bounds but fails the statistical test.
#pragma once

#include "oracle/attention/causes/judged_call.hpp"

namespace attnfuzz::oracle {

/// Marks the rows of `call` that have excess errors as wrong. The result is empty if no row fails the test.
Explanation explain_excess(JudgedCall& call, int threads);

}  // namespace attnfuzz::oracle
