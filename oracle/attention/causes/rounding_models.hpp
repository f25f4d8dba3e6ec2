// Tests whether coarser arithmetic reproduces a kernel's errors, and does not merely allow errors of their
// size.
#pragma once

#include "oracle/attention/causes/found.hpp"
#include "oracle/attention/causes/judged_call.hpp"

namespace attnfuzz::oracle {

/// Keeps the candidates that account for the errors of the calls' wrong rows. Each is one or two steps of
/// coarser arithmetic. If the steps have an exact model, it must reproduce the errors, and the closest comes
/// first. Other steps must pass the statistical test, and are kept only if no exact model is decisive.
std::vector<Found> reproducing(std::vector<Found> candidates, std::span<const JudgedCall> calls);

}  // namespace attnfuzz::oracle
