// Models of right kernels stay within the bound on values chosen to push them out of it.
#include <gtest/gtest.h>

#include <iostream>

#include "tests/oracle/attention/hostile.hpp"

namespace attnfuzz::oracle::test {
namespace {

/// Runs `count` random models that take `steps`, and judges them as if they had declared `declared`.
Tally run_trials(EnumSet<Step> steps, EnumSet<Step> declared, int count, bool fp8 = false) {
  Tally total;
  for (int trial = 0; trial < count; ++trial) {
    Random random(trial);
    auto [call, model, text] = draw_hostile(
        random, steps,
        {trial % 200 == (fp8 ? 199 : 0) ? std::optional(5000) : std::nullopt, trial % 4 == 1, false, fp8});
    model.run(call);
    call.semantics.arithmetic.steps = declared;
    const Verdict verdict = call.verdict();
    total += verdict.tally;
    if (!verdict.mismatch) continue;
    if (steps != declared) break;
    const Mismatch& wrong = *verdict.mismatch;
    ADD_FAILURE() << "trial " << trial << ", " << text << ": " << name_of(wrong.output) << " is " << wrong.got
                  << ", not " << wrong.exact << " +/- " << wrong.bound
                  << (wrong.excess ? ", by the statistical test" : "");
  }
  return total;
}

/// Returns the largest error over bound.
double expect_sound(EnumSet<Step> steps, int count, bool fp8 = false) {
  const Tally tally = run_trials(steps, steps, count, fp8);
  std::cout << (fp8 ? "FP8, " : "") << "steps {" << steps.text() << "}: largest error over bound "
            << tally.worst_ratio << ", judged " << tally.judged << " of " << tally.judged + tally.not_judged
            << '\n';
  EXPECT_GT(tally.judged, tally.not_judged / 2);
  return tally.worst_ratio;
}

TEST(Soundness, PlainArithmetic) {
  EXPECT_GT(expect_sound({}, 10'000), 0.9) << "the bound has slack, or the models are too tame";
}

TEST(Soundness, AllStepsTogether) {
  EnumSet<Step> all;
  for (const Step step : kEvery<Step>) all.set(step);
  expect_sound(all, 2000);
}

TEST(Soundness, Fp8InputsAloneLeaveTheBoundSharp) { EXPECT_GT(expect_sound({}, trials(4000), true), 0.9); }

TEST(Soundness, Fp8InputsWithTheOtherSteps) {
  for (const Step step : kEvery<Step>) expect_sound({step}, trials(150), true);
}

TEST(Soundness, EachFp8StepStaysWithinItsBoundAndFailsUnlessDeclared) {
  for (const Step step : kFp8Steps.members()) {
    expect_sound({step}, trials(300), true);
    EXPECT_GT(run_trials({step}, {}, 1000, true).wrong, 0) << name_of(step);
  }
}

TEST(Soundness, Fp8StepsTogether) {
  EnumSet<Step> all;
  for (const Step step : every<Step>()) all.set(step);
  for (const EnumSet<Step> steps : {EnumSet{Step::fp8_weights, Step::fp8_sums}, kFp8Steps, all}) {
    EXPECT_GT(run_trials(steps, steps, trials(300), true).judged, 1000) << steps.text();
  }
}

class DeclaredStep : public testing::TestWithParam<Step> {};

TEST_P(DeclaredStep, StaysWithinItsBound) { expect_sound({GetParam()}, 2000); }

TEST_P(DeclaredStep, FailsUnlessDeclared) { EXPECT_GT(run_trials({GetParam()}, {}, 2000).wrong, 0); }

INSTANTIATE_TEST_SUITE_P(Soundness, DeclaredStep, testing::ValuesIn(kEvery<Step>),
                         [](const auto& instance) { return std::string(name_of(instance.param)); });

}  // namespace
}  // namespace attnfuzz::oracle::test
