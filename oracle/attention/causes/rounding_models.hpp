// Tests whether coarser arithmetic reproduces a kernel's errors, and does not merely allow errors of their
// size.
#pragma once

#include "oracle/attention/causes/found.hpp"
#include "oracle/attention/causes/judged_call.hpp"

namespace attnfuzz::oracle {

/// Keeps the candidates whose model reproduces the errors of the calls' wrong rows, with the closest first.
/// Each candidate is one or two steps of coarser arithmetic.
std::vector<Found> reproducing(std::vector<Found> candidates, std::span<const JudgedCall> calls);

}  // namespace attnfuzz::oracle
