// A call whose tensors a worker keeps for the search for a cause.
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
