// A call whose tensors a worker keeps for the search for a cause.
#pragma once

#include <memory>
#include <vector>

#include "harness/attention/logical.hpp"

namespace attnfuzz {

/// A call before its stages.
struct GivenCall {
  Call call;
  LogicalInputs inputs;
};

struct ObservedCall {
  Call call;
  Semantics semantics;
  LogicalInputs inputs;
  LogicalOutputs outputs;
  std::vector<oracle::RowRange> rows;
  std::shared_ptr<const GivenCall> given;  ///< It is null unless the call has stages.
};

}  // namespace attnfuzz
