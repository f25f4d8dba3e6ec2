// Judges the numbers that some kernels report of a row's keys alone, without its sink.
#pragma once

#include "oracle/attention/inputs.hpp"
#include "problem/result/verdict.hpp"

namespace attnfuzz::oracle {

/// Each is [q_len, heads.q, 1], and its `data` is null if the subject gives none.
struct KeyStatistics {
  TensorView lse;
  TensorView max_logits;  ///< The largest score, in the base of the log-sum-exp. It is -inf without keys.
};

/// Judges the wanted rows on the CPU, with one entry of `given` for each request. A call with max_logits must
/// have no ALiBi and no dense mask.
Verdict judge_key_statistics(Problem problem, std::span<const KeyStatistics> given, const Method& method);

}  // namespace attnfuzz::oracle
