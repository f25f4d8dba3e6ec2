// Detects small systematic errors, which stay within any worst-case bound. See "Accuracy" in
// docs/internals/bound.md.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "oracle/attention/inputs.hpp"
#include "oracle/attention/judge.hpp"

namespace attnfuzz::oracle {

/// One call's errors, in units of the root-mean-square error of an ideal kernel: one that is exact, but for
/// rounding its weights and its output to nearest.
struct Accuracy {
  double error = 0;  ///< Root mean square.
  double bias = 0;   ///< The mean error, which is positive away from zero.
};

/// Supports only causal and dense masks and no score options. A causal mask must leave every row a key.
Accuracy measure_accuracy(const Problem& problem, std::span<const RequestOutputs> outputs);

/// A sign test over independent calls. Returns a complaint if every call exceeds the same limit.
std::optional<std::string> judge_accuracy(std::span<const Accuracy> calls);

}  // namespace attnfuzz::oracle
