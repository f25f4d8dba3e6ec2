// No search finds inputs that take a correct backward pass out of the bound.
#include "tests/oracle/attention/climb.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <iostream>

#include "tests/oracle/attention/hostile.hpp"
#include "tests/oracle/backward/training_call.hpp"

namespace attnfuzz::oracle::test {
namespace {

struct GradientClimb {
  Hostile start;
  BackwardModel model;
  EnumSet<Step> taken;
  Output output;

  /// Any wrong element gives infinity. As in the forward search, subnormal results count only if they are
  /// wrong.
  double ratio_of(TrainingCall& training) const {
    const EnumSet<Step> declared = std::exchange(training.call.semantics.arithmetic.steps, taken);
    start.model.run(training.call);
    const std::map<Output, Tensor> results = model.run(training);
    training.call.semantics.arithmetic.steps = declared;
    const backward::Gradients exact = training.gradients();
    double worst = 0;
    for (const auto& entry : results) {
      backward::for_each_element(
          exact[entry.first], entry.second.view(), [&](auto, auto, auto, const Element& element, float got) {
            if (!element.admits(got)) worst = kInfinity;
            const bool is_normal =
                std::abs(element.value) >= smallest_normal(training.call.semantics.out_dtype);
            if (entry.first == output && is_normal && element.bound < kInfinity)
              worst = std::max(worst, element.error(got) / element.bound);
          });
    }
    return worst;
  }
};

/// Climbs from the start that `seed` draws, and returns the largest error over bound that it reaches.
double climb_gradients(int seed, Output output, EnumSet<Step> taken, EnumSet<Step> declared) {
  Random random(seed);
  const int keys = 1 + random.below(one_of(random, {2, 4, 8, 40}));
  GradientClimb search{draw_hostile(random, declared, {keys, random.below(4) == 0})};
  search.model = {static_cast<BackwardModel::Rounds>(random.below(3)), random.below(2) == 1,
                  random.below(3) == 0};
  search.taken = taken;
  search.output = output;
  search.start.call.semantics.conventions = {};
  TrainingCall training(search.start.call, random, random.below(3) == 0);
  double best = search.ratio_of(training);
  for (int moves = 400; moves > 0 && best <= 1; --moves) {
    TrainingCall next = training;
    if (random.below(4) == 0) {
      move_part(next.dout.front(), 2, next.call.semantics.heads.v_size, random);
    } else {
      move_something(next.call, random);
    }
    const double ratio = search.ratio_of(next);
    if (ratio < best) continue;
    best = ratio;
    training = std::move(next);
  }
  if (best > 1 && taken == declared) {
    training.with_problem([&](const backward::Problem& problem) {
      const std::map<Output, Tensor> tensors = search.model.run(training);
      backward::Results results;
      for (const auto& [name, tensor] : tensors) results[name] = tensor.view();
      backward::Gradients exact = training.gradients();
      const Mismatch wrong = backward::judge(problem, exact, results).mismatch.value_or(Mismatch{});
      ADD_FAILURE() << fmt::format("start {}: {}, {}\n{}\n{}", seed, name_of(wrong.output),
                                   describe(wrong, "row", false), search.start.text,
                                   spelled_out(training.call));
    });
  }
  return best;
}

TEST(Soundness, ClimbingKeepsGradientsWithinTheBound) {
  for (const EnumSet<Step> steps : {EnumSet<Step>{}, {Step::scaled_q}, {Step::narrow_partials}}) {
    std::map<Output, double> worst;
    for (int seed = 0; seed < trials(40); ++seed) {
      const Output output = backward::kGradientOutputs.at(seed % 4);
      worst[output] = std::max(worst[output], climb_gradients(seed, output, steps, steps));
    }
    for (const auto& [output, ratio] : worst) {
      std::cout << fmt::format("[{}] {}: largest error over bound {:.3f}\n", steps.text(), name_of(output),
                               ratio);
      EXPECT_GT(ratio, 0.2) << "the search is too weak";
    }
  }
}

TEST(Soundness, ClimbingFindsABackwardStepThatIsNotDeclared) {
  int found = 0;
  for (int seed = 0; seed < 12; ++seed)
    found += climb_gradients(seed, Output::dv, {Step::scaled_q}, {}) > 1 ? 1 : 0;
  EXPECT_GE(found, 3);
}

}  // namespace
}  // namespace attnfuzz::oracle::test
