// The fp64 oracle against the multiprecision one, with all options crossed.
#include <gtest/gtest.h>

#include "tests/oracle/attention/any_call.hpp"
#include "tests/oracle/attention/hostile.hpp"

namespace attnfuzz::oracle::test {
namespace {

TEST(Agreement, Fp64MatchesMultiprecisionInValuesAndBounds) {
  std::int64_t judged = 0;
  for_any_call(trials(300), CallSize::small,
               [&](Call& call) { judged += assert_agree(call.answers(), call.answers({Precision::exact})); });
  EXPECT_GT(judged, 10'000);
}

// Only a large product sums its sizes in fp32.
TEST(Agreement, LargeBlocksHaveBoundsNoLowerAndHardlyHigher) {
  std::int64_t judged = 0;
  std::int64_t higher = 0;
  for_any_call(trials(80), CallSize::tiled, [&](Call& call) {
    const Answers all = call.answers();
    for (RowRange& range : call.rows) range.begin = std::max(range.begin, range.end - 1);
    const Answers exact = call.answers({Precision::exact});
    Answers fast;
    for (const auto& [id, answer] : exact) {
      fast[id] = all.at(id);
      higher += fast[id].out[0].bound > answer.out[0].bound * (1 + 1e-7) ? 1 : 0;
    }
    judged += assert_agree(fast, exact, kMostExcess);
  });
  EXPECT_GT(judged, 1'000);
  EXPECT_GT(higher, 10);
}

}  // namespace
}  // namespace attnfuzz::oracle::test
