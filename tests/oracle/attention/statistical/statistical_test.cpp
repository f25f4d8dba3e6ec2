// The statistical test passes right kernels, and finds on long rows what the worst-case bound cannot.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <iostream>

#include "oracle/attention/statistical/row_test.hpp"
#include "tests/oracle/attention/causes/misread.hpp"
#include "tests/oracle/attention/long_rows.hpp"

namespace attnfuzz::oracle::test {
namespace {

/// Gives every row to the second stage, also those that the screen would clear. Returns the share of the rows
/// in which zeros would have failed.
double expect_no_alarm(EnumSet<Step> steps, int count, bool fp8 = false) {
  int telling = 0;
  for (int trial = 0; trial < count; ++trial) {
    Random random(trial);
    auto [call, model, text] = draw_long_row(random, steps, fp8);
    model.run(call);
    const std::vector<RequestInputs> inputs = call.inputs();
    const Problem problem{call.semantics, inputs, call.rows};
    const std::vector<double> got = output_row(problem, call.outputs(), {});
    if (call.answers().begin()->second.out[0].bound == kInfinity) continue;
    const auto allowance = allowance_for(stated_row(problem, {}), Correlation::measured);
    if (!allowance) continue;
    telling += allowance->admits(std::vector<double>(got.size())) ? 0 : 1;
    if (allowance->admits(got)) continue;
    const Excess excess = allowance->excess(got);
    ADD_FAILURE() << "steps {" << steps.text() << "}, trial " << trial << ", " << text << ": the error is "
                  << excess.error / excess.limit << " times the limit";
  }
  std::cout << "steps {" << steps.text() << "}: zeros would fail in " << telling << " of " << count
            << " rows\n";
  return static_cast<double>(telling) / count;
}

TEST(StatisticalSoundness, PlainArithmetic) { EXPECT_GT(expect_no_alarm({}, trials(200)), 0.9); }

TEST(StatisticalSoundness, EachStep) {
  for (const Step step : kEvery<Step>) EXPECT_GT(expect_no_alarm({step}, trials(25)), 0.5);
}

TEST(StatisticalSoundness, Fp8) {
  for (const EnumSet<Step> steps : {EnumSet<Step>{},
                                    {Step::descaled_kv, Step::tf32},
                                    {Step::fp8_q},
                                    {Step::fp8_weights},
                                    {Step::fp8_weights, Step::fp8_sums}})
    EXPECT_GT(expect_no_alarm(steps, trials(25), true), 0.3);
}

/// Two keys share nearly all the weight, and are so close that they form one group. The columns of the other
/// keys decide which partial sum of that group is the longest, and it is zero in the two that matter.
TEST(StatisticalSoundness, CloseKeysMayRoundApartInColumnsOfTheirOwn) {
  Call call({1, 1, 1, 64}, Dtype::fp16);
  call.semantics.arithmetic.steps = {Step::fp8_weights};
  call.semantics.options.scale = 0.0125F;
  call.has_lse = false;
  Request& request = call.add(1, 64);
  request.q.set(0, 0, 0, 1);
  request.k.fill([](std::int64_t key, int, int) { return key < 2 ? static_cast<double>(-key) : -448; });
  aim_probes(request, 0);
  for (Tensor* tensor : {&request.q, &request.k, &request.v}) *tensor = tensor->as(Dtype::e4m3);
  FlashModel{}.run(call);
  ASSERT_EQ(request.out.at(0, 0, 0), request.out.at(0, 0, 1));
  EXPECT_FALSE(call.verdict().mismatch);
}

/// Two rows of normal values, answered by a model of a right kernel.
Call long_decode(Dtype dtype, int keys, EnumSet<Step> steps = {}) {
  Call call({2, 1, 16, 64}, dtype);
  call.semantics.arithmetic.steps = steps;
  call.has_lse = false;
  Random random(1);
  Request& request = call.add(1, keys);
  fill_normal(request, random);
  if (!(steps & kFp8Steps).empty()) {
    for (Tensor* tensor : {&request.q, &request.k, &request.v}) *tensor = tensor->as(Dtype::e4m3);
  }
  FlashModel{.splits = 4}.run(call);
  return call;
}

void scale_output(Call& call, double factor) {
  Tensor& out = call.requests[0].out;
  out.fill([&](std::int64_t row, int head, int c) { return factor * out.at(row, head, c); });
}

void lose_keys(Call& call, int first, int count) {
  Request& request = call.requests[0];
  request.bias = Tensor(Dtype::fp32, 1, 2, static_cast<int>(request.kv_len));
  request.bias.fill(
      [&](std::int64_t, int, int key) { return key >= first && key < first + count ? -kInfinity : 0; });
  FlashModel{}.run(call);
  request.bias = {};
}

Explanation explained_excess(const Call& call) {
  const std::optional<Mismatch> mismatch = call.verdict().mismatch;
  EXPECT_TRUE(mismatch && mismatch->excess && mismatch->excess->error > mismatch->excess->limit &&
              mismatch->excess->limit > mismatch->excess->typical);
  return explain(call);
}

TEST(StatisticalTest, JudgesALongRowThatTheBoundCannot) {
  const Call call = long_decode(Dtype::bf16, 70'000);
  const std::vector<Element> row = call.answers().begin()->second.out;
  ASSERT_LT(std::ranges::count(row, true, &Element::judged), 32);
  const Verdict verdict = call.verdict();
  EXPECT_FALSE(verdict.mismatch || verdict.unjudged);
  EXPECT_EQ(verdict.tally.output_judged(), 128);
}

TEST(StatisticalTest, FindsAndNamesAFactorOnTheOutput) {
  for (const auto& [dtype, factor] :
       {std::pair{Dtype::bf16, 0.97}, {Dtype::fp16, 1.004}, {Dtype::fp32, 0.99}}) {
    Call call = long_decode(dtype, 32'768);
    scale_output(call, factor);
    const Departure found = explained_excess(call).causes.at(0).departures.at(0);
    EXPECT_EQ(found.name, "output_factor");
    EXPECT_NEAR(found.fit.value().value, factor, 0.002);
  }
}

TEST(StatisticalTest, AllowsForATruncatedSumInFp16ButNotForAFactorOfOneInFiveHundred) {
  Call call = long_decode(Dtype::fp16, 32'768);
  call.requests[0].v.fill([&](std::int64_t key, int, int c) { return call.requests[0].v.at(key, 0, c) + 4; });
  FlashModel{.truncating = true}.run(call);
  EXPECT_FALSE(call.verdict().mismatch);
  for (const double factor : {0.998, 1.002}) {
    FlashModel{}.run(call);
    scale_output(call, factor);
    EXPECT_TRUE(call.verdict().mismatch) << factor;
  }
}

TEST(StatisticalTest, FindsAndNamesLostKeys) {
  Call call = long_decode(Dtype::bf16, 32'768);
  lose_keys(call, 4096, 32);
  const Cause cause = explained_excess(call).causes.at(0);
  EXPECT_NEAR(cause.departures.at(0).fit.value().value, 4096, 2) << cause.text;
  EXPECT_NEAR(cause.departures.at(1).fit.value().value, 4127, 2) << cause.text;
  lose_keys(call, 32'768 - 32, 32);
  EXPECT_EQ(explained_excess(call).causes.at(0).text, "every request loses its last 32 keys");
}

TEST(StatisticalTest, FindsOneWrongElementOnEitherOracle) {
  Call call = long_decode(Dtype::bf16, 4096);
  call.requests[0].out.set(0, 1, 9, call.requests[0].out.at(0, 1, 9) + 0.002);
  for (const Precision precision : {Precision::cpu, Precision::gpu}) {
    const Mismatch found = call.verdict({precision}).mismatch.value();
    EXPECT_EQ(std::tuple(found.excess.has_value(), found.head, found.column), std::tuple(true, 1, 9));
  }
}

TEST(StatisticalTest, JudgesFp8) {
  Call call = long_decode(Dtype::bf16, 32'768, {Step::fp8_weights, Step::fp8_sums});
  EXPECT_FALSE(call.verdict().mismatch || call.verdict().unjudged);
  scale_output(call, 0.7);
  EXPECT_EQ(explained_excess(call).causes.at(0).departures.at(0).name, "output_factor");
  scale_output(call, 0);
  EXPECT_EQ(explained_excess(call).causes.at(0).text, "the failing rows are all zeros");
}

TEST(StatisticalTest, NamesTheStepThatWouldExcuseAnError) {
  Call call = long_decode(Dtype::fp32, 8192, {Step::bf16_operands});
  EXPECT_FALSE(call.verdict().mismatch);
  call.semantics.arithmetic.steps = {};
  EXPECT_THAT(text_of(explained_excess(call)), testing::HasSubstr("the step \"bf16_operands\""));
}

TEST(Evidence, ARequestThatIsMostlyUnjudgedIsNamedWhateverTheOthersAndTheLseSay) {
  Call call({1, 1, 8, 8}, Dtype::fp16);
  call.semantics.options.causal = true;
  Random random(2);
  fill_normal(call.add(40, 40), random);
  fill_normal(call.add(5, 5), random);
  call.answer_rightly();
  call.requests[1].v.set(3, 0, 0, NAN);
  EXPECT_FALSE(call.verdict().unjudged);
  call.requests[1].v.set(1, 0, 0, NAN);
  for (const Precision precision : {Precision::cpu, Precision::exact, Precision::gpu}) {
    const Verdict verdict = call.verdict({precision});
    const UnjudgedRequest found = verdict.unjudged.value();
    EXPECT_EQ(std::tie(found.request, found.elements, found.not_judged, found.unbounded),
              std::tuple(1, 40, 32, 32));
    EXPECT_EQ(std::tie(verdict.tally.lse_judged, verdict.tally.lse_not_judged), std::tuple(45, 0));
  }
}

TEST(Evidence, ARowIsNotJudgedIfZerosWouldPassBothTests) {
  Call call = long_decode(Dtype::bf16, 4096);
  call.semantics.arithmetic = {{Step::narrow_partials, Step::truncation}, 4};
  scale_output(call, 0);
  const Verdict verdict = call.verdict();
  EXPECT_FALSE(verdict.mismatch);
  EXPECT_EQ(verdict.unjudged.value().unbounded, 0);
}

}  // namespace
}  // namespace attnfuzz::oracle::test
