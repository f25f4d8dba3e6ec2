// The statistical test passes correct gradients of long sums, and sees errors that lie within the bound.
#include <gtest/gtest.h>

#include "tests/oracle/attention/hostile.hpp"
#include "tests/oracle/backward/training_call.hpp"

namespace attnfuzz::oracle::test {
namespace {

struct LongVerdict {
  Verdict bound;
  std::optional<Mismatch> statistical;
};

/// `spoil` may change each element of one gradient, given its index and its value.
LongVerdict judge_long_call(int seed, int rows, int keys, Output spoiled = Output::dq,
                            const std::function<double(std::int64_t, double)>& spoil = nullptr) {
  Random random(seed);
  const int size = spoil ? 32 : one_of(random, {1, 4, 32});
  Call call({spoil ? 1 : 1 + random.below(2), 1, size, size},
            spoil ? Dtype::bf16 : one_of(random, {Dtype::bf16, Dtype::fp16, Dtype::fp32}));
  fill_normal(call.add(rows, keys), random);
  if (!spoil) call.semantics.options.scale = one_of(random, {0.001F, 0.2F, 1.5F});
  call.answer_rightly();
  const TrainingCall training(std::move(call), random, false);
  const BackwardModel model{static_cast<BackwardModel::Rounds>(random.below(3)), random.below(2) == 1,
                            random.below(2) == 1};
  std::map<Output, Tensor> tensors = model.run(training);
  Tensor& target = tensors.at(spoiled);
  if (spoil)
    target.fill([&](std::int64_t token, int head, int c) { return spoil(token, target.at(token, head, c)); });
  backward::Results results;
  for (const auto& [output, tensor] : tensors) results[output] = tensor.view();
  return training.with_problem([&](const backward::Problem& problem) -> LongVerdict {
    backward::Gradients exact = backward::gradients_of(problem);
    return {backward::judge(problem, exact, results), backward::test_long_sums(problem, exact, results)};
  });
}

TEST(StatisticalSoundness, PassesCorrectGradients) {
  for (int seed = 0; seed < trials(24); ++seed) {
    const LongVerdict verdict =
        seed % 2 == 0 ? judge_long_call(seed, 4, 3000) : judge_long_call(seed, 1500, 6);
    EXPECT_FALSE(verdict.bound.mismatch) << seed;
    EXPECT_FALSE(verdict.statistical) << seed << ": " << describe(*verdict.statistical, "row", false);
  }
}

/// With one key that has a value, every other dS has the same sign, and is below the range of fp16.
TEST(StatisticalSoundness, PassesGradientsWhoseTermsUnderflowTogether) {
  for (int seed = 0; seed < 4; ++seed) {
    Random random(seed);
    Call call({1, 1, 1, 1}, Dtype::fp16);
    Request& request = call.add(9, 32769);
    fill_normal(request, random);
    request.v.fill([](std::int64_t key, int, int) { return key == 7616 ? 32 : 0; });
    call.answer_rightly();
    const TrainingCall training(std::move(call), random, false);
    const std::map<Output, Tensor> tensors = BackwardModel{}.run(training);
    const auto mismatch = training.with_problem([&](const backward::Problem& problem) {
      return backward::test_long_sums(problem, backward::gradients_of(problem),
                                      {{Output::dq, tensors.at(Output::dq).view()}});
    });
    EXPECT_FALSE(mismatch) << seed << ": " << describe(*mismatch, "row", false);
  }
}

TEST(StatisticalTest, SeesGradientsThatAreOffByATenth) {
  for (const Output output : {Output::dq, Output::dk, Output::dv}) {
    const auto spoil = [](std::int64_t token, double value) { return token == 2 ? value * 1.1 : value; };
    const LongVerdict verdict = output == Output::dq ? judge_long_call(1, 4, 8000, output, spoil)
                                                     : judge_long_call(1, 4000, 64, output, spoil);
    EXPECT_FALSE(verdict.bound.mismatch) << name_of(output);
    ASSERT_TRUE(verdict.statistical) << name_of(output);
    EXPECT_EQ(verdict.statistical->output, output);
    EXPECT_EQ(verdict.statistical->row, 2);
  }
}

}  // namespace
}  // namespace attnfuzz::oracle::test
