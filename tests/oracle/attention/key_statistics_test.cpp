// max_logits, and a log-sum-exp that leaves out the sinks.
#include "oracle/attention/key_statistics.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {
namespace {

/// One row has the scores -1, 2 and 1, and a sink of 5. A second request has a row without keys.
class RowStatistics : public ::testing::Test {
 protected:
  RowStatistics() {
    call_.semantics.options.scale = 0.5;
    call_.semantics.options.sinks = {5};
    Request& request = call_.add(1, 3);
    request.q.set(0, 0, 0, 2);
    for (int key = 0; key < 3; ++key) request.k.set(key, 0, 0, std::array{-1, 2, 1}.at(key));
    call_.add(1, 0);
  }

  /// Each number that is left out is not given to the judge.
  Verdict verdict_on(std::optional<double> lse, std::optional<double> max_logit,
                     double of_empty_row = -INFINITY) const {
    const std::array<float, 3> numbers{static_cast<float>(lse.value_or(0)),
                                       static_cast<float>(max_logit.value_or(0)),
                                       static_cast<float>(of_empty_row)};
    const auto view = [&](bool is_given, int index) {
      return is_given ? TensorView{reinterpret_cast<const std::byte*>(&numbers.at(index))} : TensorView{};
    };
    const std::array<KeyStatistics, 2> given{{{view(lse.has_value(), 0), view(max_logit.has_value(), 1)},
                                              {view(lse.has_value(), 2), view(max_logit.has_value(), 2)}}};
    return judge_key_statistics({call_.semantics, call_.inputs(), call_.rows}, given, {});
  }

  Call call_{{1, 1, 8, 8}, Dtype::bf16};
  const double sum_ = std::exp(-1) + std::exp(2) + std::numbers::e;
};

TEST_F(RowStatistics, PassWhenRightAndAreAllJudged) {
  const Verdict verdict = verdict_on(std::log(sum_), 2);
  EXPECT_FALSE(verdict.mismatch);
  EXPECT_EQ(verdict.tally.judged, 4);
  EXPECT_EQ(verdict_on({}, 2).tally.judged, 2);
}

TEST_F(RowStatistics, LeaveOutTheSink) {
  EXPECT_EQ(verdict_on(std::log(sum_ + std::exp(5)), 2).mismatch.value().output, Output::lse);
  EXPECT_EQ(verdict_on(std::log(sum_), 5).mismatch.value().output, Output::max_logits);
}

TEST_F(RowStatistics, FailWithAMaximumThatIsUnscaledInAnotherBaseOrOfAnotherKey) {
  for (const double wrong : {4.0, 2 * std::numbers::log2e, 1.0, 2.05, double{NAN}}) {
    const Mismatch mismatch = verdict_on({}, wrong).mismatch.value();
    EXPECT_EQ(mismatch.request, 0);
    EXPECT_EQ(mismatch.exact, 2);
  }
}

TEST_F(RowStatistics, HaveNoFiniteMaximumWithoutKeys) {
  for (const double wrong : {0.0, -1e30}) EXPECT_EQ(verdict_on({}, 2, wrong).mismatch.value().request, 1);
}

TEST_F(RowStatistics, FollowTheBaseTheCapAndTheMask) {
  call_.semantics.conventions.lse_base = LseBase::two;
  EXPECT_FALSE(verdict_on(std::log2(sum_), 2 * std::numbers::log2e).mismatch);
  EXPECT_TRUE(verdict_on({}, 2).mismatch);
  call_.semantics.conventions = {};
  call_.semantics.options.softcap = 2;
  EXPECT_FALSE(verdict_on({}, 2 * std::tanh(1)).mismatch);
  EXPECT_TRUE(verdict_on({}, 2).mismatch);
  call_.semantics.options.softcap = 0;
  call_.semantics.options.window_left = 0;
  EXPECT_FALSE(verdict_on(1, 1).mismatch);
  EXPECT_TRUE(verdict_on({}, 2).mismatch);
}

}  // namespace
}  // namespace attnfuzz::oracle::test
