// Faults that match no fault model get no cause, and a cause says no more than is known.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <iostream>

#include "tests/oracle/attention/causes/misread.hpp"
#include "tests/oracle/attention/hostile.hpp"

namespace attnfuzz::oracle::test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

/// Three ragged causal requests, longer than two tiles of 16.
Call ragged_call(Random& random, Dtype dtype = Dtype::bf16) {
  Call call({4, 2, 16, 16}, dtype);
  call.semantics.options.causal = true;
  call.has_lse = random.below(2) == 0;
  fill_normal(call.add(1, 33 + random.below(20)), random);
  fill_normal(call.add(24, 40), random);
  fill_normal(call.add(3, 4 + random.below(40)), random);
  return call;
}

TEST(Causes, OtherFaultsGetNone) {
  int failing = 0;
  for (int trial = 0; trial < trials(48); ++trial) {
    Random random(trial);
    Call call = ragged_call(random, kEvery<Dtype>.at(random.below(3)));
    const std::int64_t at = 1 + random.below(30);
    const double size = one_of(random, {0.02, 0.05, 1.0});
    const std::array<Meddling, 8> meddlings{
        [&](const RowId&, std::int64_t key, double s) { return key == at ? -kInfinity : s; },
        [&](const RowId&, std::int64_t key, double s) { return key / 16 == 1 ? -kInfinity : s; },
        [&](const RowId& id, std::int64_t key, double s) {
          return key >= call.requests[id.request].kv_len / 16 * 16 ? -kInfinity : s;
        },
        [&](const RowId& id, std::int64_t key, double s) {
          return id.row == at / 2 && key == 0 ? -kInfinity : s;
        },
        [&](const RowId& id, std::int64_t, double s) { return id.head == 1 ? s * (1 + size) : s; },
        [&](const RowId&, std::int64_t key, double s) { return key < 16 ? s + size : s; },
        [&](const RowId&, std::int64_t, double s) { return s + size * random.normal(); },
        [&](const RowId&, std::int64_t, double) { return -kInfinity; }};
    const std::size_t kind = trial % (meddlings.size() + 4);
    misread(call, {}, nullptr, kind < meddlings.size() ? meddlings.at(kind) : Meddling{});
    Tensor& out = call.requests[1].out;
    if (kind == 8) out.set(at / 2, 1, 3, NAN);
    if (kind == 9) out.fill([&](std::int64_t, int, int) { return random.normal(); });
    if (kind == 10)
      out.fill([&](std::int64_t row, int head, int c) { return out.at(row, head, c) * (1 + size); });
    if (kind == 11) out.set(3, 0, 0, out.at(3, 0, 0) + 1.2 * call.answers().at({1, 3, 0}).out[0].bound);
    if (!call.verdict().mismatch) continue;
    ++failing;
    const Explanation explanation = explain(call);
    // Last tiles that are lost can all end at one key, or be equally long.
    for (const Cause& cause : explanation.causes) {
      EXPECT_TRUE(kind == 2 && is_same_function(call, call, cause, {}))
          << "trial " << trial << text_of(explanation);
    }
    EXPECT_FALSE(kind >= 7 && explanation.nearest) << "trial " << trial << text_of(explanation);
  }
  std::cout << failing << " other faults\n";
  EXPECT_GT(failing, 36);
}

TEST(Causes, ADecodeThatLosesItsLastKeysIsNotCalledTopLeft) {
  Random random(1);
  Call call({4, 2, 16, 16}, Dtype::bf16);
  fill_normal(call.add(1, 35), random);
  misread(call, {}, nullptr,
          [](const RowId&, std::int64_t key, double s) { return key >= 32 ? -kInfinity : s; });
  const Explanation explanation = explain(call);
  EXPECT_EQ(
      text_of(explanation),
      "\n  cause: every request loses its last 3 keys\n  cause: no request is read past its first 32 keys");
}

TEST(Causes, LooserArithmeticIsOnlyConsistent) {
  for (const Step step : {Step::scaled_q, Step::tf32, Step::narrow_scores, Step::bf16_operands}) {
    Random random(1);
    Call call =
        ragged_call(random, step == Step::tf32 || step == Step::bf16_operands ? Dtype::fp32 : Dtype::bf16);
    for (Request& request : call.requests)
      request.q.fill([&](std::int64_t, int, int) { return 12 * random.normal(); });
    call.semantics.arithmetic.steps = {step};
    FlashModel{}.run(call);
    call.semantics.arithmetic.steps = {};
    ASSERT_TRUE(call.verdict().mismatch) << name_of(step);
    const Explanation explanation = explain(call);
    EXPECT_THAT(explanation.causes, IsEmpty()) << text_of(explanation);
    EXPECT_THAT(text_of(explanation), HasSubstr(fmt::format("the step \"{}\"", name_of(step))));
  }
}

TEST(Causes, TruncationIsNamedFirstAndIsNotTakenForAnotherScale) {
  int failures = 0;
  for (int seed = 0; seed < 200; ++seed) {
    Random random(seed);
    Call call({1, 1, 16, 64}, Dtype::bf16);
    call.has_lse = false;
    Request& request = call.add(1, 4);
    fill_normal(request, random);
    request.v.fill([&](std::int64_t key, int, int c) { return c % 4 == key ? 1 + random.uniform() : 0; });
    call.semantics.arithmetic.steps = {Step::truncation};
    FlashModel{}.run(call);
    call.semantics.arithmetic.steps = {};
    if (!call.verdict().mismatch) continue;
    ++failures;
    const Explanation explanation = explain(call);
    EXPECT_THAT(explanation.causes, IsEmpty()) << seed << text_of(explanation);
    ASSERT_THAT(explanation.consistent_with, testing::Not(IsEmpty())) << seed;
    EXPECT_EQ(explanation.consistent_with[0].departures.at(0).name, "truncation") << seed;
  }
  EXPECT_GT(failures, 20);
}

TEST(Causes, AFittedScaleIsAnIntervalAndNeedsEnoughRows) {
  Random random(1);
  Call call = ragged_call(random);
  misread(call, {{"scale", 0.3}});
  const Departure::Fit fit = explain(call).causes.at(0).departures.at(0).fit.value();
  EXPECT_TRUE(0.29 < fit.low && fit.low < 0.3 && 0.3 < fit.high && fit.high < 0.31)
      << fit.low << " " << fit.high;

  // Any two weights are those of some scale.
  Call tiny({1, 1, 16, 16}, Dtype::bf16);
  tiny.has_lse = false;
  fill_normal(tiny.add(1, 2), random);
  misread(tiny, {}, nullptr,
          [](const RowId&, std::int64_t key, double s) { return key == 0 ? 1.7 * s + 0.4 : 1.7 * s; });
  ASSERT_TRUE(tiny.verdict().mismatch);
  EXPECT_THAT(explain(tiny).causes, IsEmpty());
}

TEST(Causes, WithoutOneTheErrorsAreLocatedAndTheWeightsSolved) {
  Random random(1);
  Call call({4, 4, 16, 64}, Dtype::fp16);
  call.semantics.options.causal = true;
  call.has_lse = false;
  fill_normal(call.add(2, 9), random);
  fill_normal(call.add(20, 40), random);
  misread(call, {}, nullptr, [](const RowId& id, std::int64_t key, double s) {
    return id.head % 2 == 1 && key >= 32 ? -kInfinity : s;
  });
  const Explanation explanation = explain(call);
  EXPECT_THAT(explanation.causes, IsEmpty());
  EXPECT_THAT(
      explanation.where,
      ElementsAre(
          HasSubstr("of 5,632 elements"), "in request 1; rows 12 to 19; heads 1 and 3; every column",
          "errors begin with the rows that reach key 32, which is a tile edge for tile sizes up to 32"));
  for (std::size_t head = 0; head < 4; ++head) {
    for (std::size_t row = 0; row < 22; ++row)
      EXPECT_EQ(explanation.by_head.at(head, row) > 1, head % 2 == 1 && row >= 14);
  }
  EXPECT_THAT(explanation.by_column.lines, Contains("request 1, row 12, head 1"));
  const Weights& weights = explanation.weights.value();
  ASSERT_EQ(weights.actual.size(), 40U);
  EXPECT_GT(weights.expected[32], 0.004);
  EXPECT_NEAR(weights.actual[32], 0, 1e-3);
  EXPECT_NEAR(weights.actual[5], weights.expected[5] / (1 - weights.expected[32]), 1e-3);
}

}  // namespace
}  // namespace attnfuzz::oracle::test
