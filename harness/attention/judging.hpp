// Chooses the oracle for a call, and the rows that it can afford.
#pragma once

#include "harness/attention/logical.hpp"

namespace attnfuzz {

struct RowSample {
  std::vector<oracle::RowRange> rows;
  bool complete = true;
};

/// Chooses every row if the oracle needs at most `budget` multiply-adds for them. Otherwise it chooses the
/// rows at the edges of requests and of integer ranges, the first row with a NaN or an infinity, and a seeded
/// sample of about that cost.
RowSample rows_to_judge(const Call& call, const LogicalOutputs& outputs, std::int64_t budget);

struct Judgement {
  RowSample sample;
  Verdict verdict;
  bool is_from_gpu = false;
};

/// Chooses the rows that the CPU oracle can afford, or the multiprecision oracle if `method` asks for it.
RowSample rows_for_host(const Call& call, const LogicalOutputs& outputs, const oracle::Method& method);

/// With `gpu_at_hand`, the fp64 oracle judges a large call on the GPU, where it can afford more rows.
Judgement judge_call(const Call& call, const Semantics& semantics, const LogicalInputs& inputs,
                     const LogicalOutputs& outputs, const oracle::Method& method, bool gpu_at_hand);

/// Adds the wrong row to the host's sample, for the search for a cause.
std::vector<oracle::RowRange> rows_to_explain(const RowSample& for_host, const Verdict& verdict);

/// Judges max_logits, and a log-sum-exp that leaves out the sinks. judge_call() ignores both.
Verdict judge_statistics(const Call& call, const Semantics& semantics, const LogicalInputs& inputs,
                         const LogicalOutputs& outputs, const oracle::Method& method);

}  // namespace attnfuzz
