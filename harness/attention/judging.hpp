// Chooses the oracle for a call, and the rows that it can afford.
#pragma once

#include "harness/attention/logical.hpp"

namespace attnfuzz {

struct RowSample {
  std::vector<oracle::RowRange> rows;
  bool complete = true;
};

/// Every row if the oracle needs at most `budget` multiply-adds for them. Otherwise rows at the edges of
/// requests and of integer types, the first that holds a NaN or an infinity, and a seeded choice of about
/// that cost.
RowSample rows_to_judge(const Call& call, const LogicalOutputs& outputs, std::int64_t budget);

struct Judgement {
  RowSample sample;
  Verdict verdict;
};

/// Rows that the CPU can afford, or multiprecision if that is the method.
RowSample rows_for_host(const Call& call, const LogicalOutputs& outputs, const oracle::Method& method);

/// `gpu_at_hand` lets the fp64 oracle move there, and judge more rows, when the call is large enough.
Judgement judge_call(const Call& call, const Semantics& semantics, const LogicalInputs& inputs,
                     const LogicalOutputs& outputs, const oracle::Method& method, bool gpu_at_hand);

/// The host's rows and the wrong one, for the search for a cause.
std::vector<oracle::RowRange> rows_to_explain(const RowSample& for_host, const Verdict& verdict);

}  // namespace attnfuzz
