// Calls with all options crossed, for comparing one oracle with another.
#pragma once

#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {

enum class CallSize {
  small,      ///< Quick in multiprecision.
  tiled,      ///< Past a tile in rows, keys and columns.
  long_rows,  ///< Few, so that multiprecision can take them.
};

/// Fails the test unless `check` passes on `count` seeded calls, and shrinks one on which it does not.
void for_any_call(int count, CallSize size, const std::function<void(Call&)>& check);

/// What docs/internals/bound.md says that sizes summed in fp32 can add to a bound.
inline constexpr double kMostExcess = 1e-3;

/// Within for_any_call(). The error of `fast` must vanish beside the bound, and its bounds may exceed those
/// of `exact` by the share `excess`, or fall short by `shortfall` if those have an excess too. Returns how
/// many elements that are not zero were judged.
std::int64_t assert_agree(const Answers& fast, const Answers& exact, double excess = 0, double shortfall = 0);

}  // namespace attnfuzz::oracle::test
