// Judges a call of the delta rule, and explains a wrong one. See docs/reference/delta-rule.md.
#pragma once

#include <span>
#include <string>

#include "oracle/delta/problem.hpp"
#include "oracle/method.hpp"
#include "problem/result/cause.hpp"
#include "problem/result/verdict.hpp"

namespace attnfuzz::oracle::linear {

struct Judgement {
  Tally tally;
  /// Its `row` is a token of the sequence, or a row of a state.
  std::optional<Mismatch> mismatch;
  Snapshot snapshot;              ///< The state in which the mismatch lies, if it lies in one.
  std::vector<double> exact_row;  ///< The exact values of the mismatch's row.
  bool is_sampled = false;
  double worst_deviation = 0;  ///< The largest error of a row, in the statistical test's standard deviations.
};

/// If `is_whole` is not set, only a sample of the heads of a large call is judged.
Judgement judge(const Problem& problem, const Method& method, bool is_whole = false);

/// The same, but it gives up at the first wrong head, and then returns nothing.
std::optional<Judgement> judge_if_right(const Problem& problem, const Method& method, bool is_whole);

/// Such as "sequence 1, token 64, head 0, column 3: got 0, exact 0.0588 +/- 0.0007".
std::string describe_mismatch(const Problem& problem, const Judgement& judgement, bool is_unwritten);

/// The first entry is the failing call. A cause must also fit the others, which the same subject computed.
/// Of a large call it looks at a sample of the heads, which includes that of `known`.
Explanation explain(std::span<const Problem> evidence, const std::optional<Mismatch>& known = {});

}  // namespace attnfuzz::oracle::linear
