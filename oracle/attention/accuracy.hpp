// Small systematic losses, which no worst-case bound can see. docs/bound.md gives the test and its
// false-alarm rate.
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
  double bias = 0;   ///< The mean, counted away from zero.
};

/// For a problem with no mask or score option other than a causal and a dense mask, in which the causal mask
/// leaves every row a key.
Accuracy measure_accuracy(const Problem& problem, std::span<const RequestOutputs> outputs);

/// A sign test over independent calls: what is wrong, if every one of them is past the same limit.
std::optional<std::string> judge_accuracy(std::span<const Accuracy> calls);

}  // namespace attnfuzz::oracle
