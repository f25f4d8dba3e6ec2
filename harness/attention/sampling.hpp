#pragma once

#include <cstdint>
#include <vector>

#include "harness/attention/logical.hpp"
#include "oracle/attention/inputs.hpp"
#include "problem/attention/call.hpp"

namespace attnfuzz {

struct RowSample {
  std::vector<oracle::RowRange> rows;
  bool complete = true;
};

/// Every row if the oracle needs at most `budget` multiply-adds for them. Otherwise rows at the edges of
/// requests and of integer types, the first that holds a NaN or an infinity, and a seeded choice of about
/// that cost.
RowSample rows_to_judge(const Call& call, const LogicalOutputs& outputs, std::int64_t budget);

}  // namespace attnfuzz
