// Calls whose tensors a worker keeps, so that the oracle can explain the first of them.
#pragma once

#include <map>
#include <vector>

#include "harness/attention/logical.hpp"
#include "harness/worker/protocol.hpp"

namespace attnfuzz {

struct ObservedCall {
  Call call;
  Semantics semantics;
  LogicalInputs inputs;
  LogicalOutputs outputs;
  std::vector<oracle::RowRange> rows;
};

using Observations = std::multimap<Purpose, ObservedCall>;

/// Empty without a failing call.
Explanation explain(const Observations& observations, int threads);

}  // namespace attnfuzz
