// Calls whose tensors a worker keeps, so that the oracle can explain the first of them.
#pragma once

#include <vector>

#include "harness/attention/logical.hpp"

namespace attnfuzz {

struct ObservedCall {
  Call call;
  Semantics semantics;
  LogicalInputs inputs;
  LogicalOutputs outputs;
  std::vector<oracle::RowRange> rows;
};

}  // namespace attnfuzz
