// No search finds inputs that take a right kernel out of the bound.
#include "tests/oracle/attention/climb.hpp"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <attnfuzz/kernels/attention.hpp>
#include <iostream>

#include "tests/oracle/attention/hostile.hpp"

namespace attnfuzz::oracle::test {
namespace {

constexpr int kMoves = 400;

using BundledKernel = kernels::Status (*)(const kernels::Arguments&);

bool run_bundled(BundledKernel kernel, int splits, Call& call) {
  const Request& request = call.requests.front();
  const Options& options = call.semantics.options;
  const Heads& heads = call.semantics.heads;
  const std::array<std::int32_t, 2> rows{0, static_cast<std::int32_t>(request.q_len)};
  const std::array<std::int32_t, 2> keys{0, static_cast<std::int32_t>(request.kv_len)};
  const auto input = [](const Tensor& tensor) {
    return kernels::Input{tensor.view().data, tensor.view().token_stride};
  };
  const auto memory = [](const Tensor& tensor) -> void* {
    return const_cast<std::byte*>(tensor.view().data);
  };
  constexpr std::array kTypes{kernels::Dtype::fp16, kernels::Dtype::bf16, kernels::Dtype::fp32};
  kernels::Arguments a{kTypes.at(static_cast<std::size_t>(call.semantics.out_dtype)),
                       1,
                       1,
                       1,
                       heads.qk_size,
                       heads.v_size,
                       input(request.q),
                       input(request.k),
                       input(request.v),
                       {memory(request.out), heads.v_size},
                       {static_cast<float*>(memory(request.lse))},
                       rows.data(),
                       keys.data()};
  a.total_q = a.max_seqlen_q = rows[1];
  a.max_seqlen_k = keys[1];
  a.softmax_scale = options.scale.value_or(static_cast<float>(1 / std::sqrt(heads.qk_size)));
  a.causal = options.causal;
  a.window_left = options.window_left;
  a.softcap = options.softcap;
  a.temperature_len = options.temperature_len;
  a.alibi_slopes.data = request.slopes.empty() ? nullptr : request.slopes.data();
  a.sinks = options.sinks.empty() ? nullptr : options.sinks.data();
  a.num_splits = splits;
  std::vector<std::byte> workspace(kernels::workspace_size(a));
  a.workspace = workspace.data();
  a.workspace_bytes = workspace.size();
  return kernel(a).ok();
}

struct Climber {
  std::string name;
  EnumSet<Step> steps;
  BundledKernel bundled = nullptr;  ///< Otherwise a model.
};

void PrintTo(const Climber& climber, std::ostream* stream) { *stream << climber.name; }

/// Climbs from the start that `seed` draws, and returns the largest error over bound that it reaches.
double climb_from(const Climber& climber, int seed, Output output, EnumSet<Step> declared,
                  int moves = kMoves) {
  Random random(seed);
  const int keys = 1 + random.below(one_of(random, {2, 4, 8, 8, 70}));
  Hostile start = draw_hostile(random, declared,
                               {keys, climber.bundled == nullptr && random.below(4) == 0,
                                climber.bundled != nullptr && climber.bundled != kernels::plain});
  if (climber.bundled != nullptr) start.call.semantics.conventions = {};
  const AnyKernel kernel = [&](Call& call) {
    if (climber.bundled != nullptr) return run_bundled(climber.bundled, start.model.splits, call);
    call.semantics.arithmetic.steps = climber.steps;
    start.model.run(call);
    call.semantics.arithmetic.steps = declared;
    return true;
  };
  const double ratio = climb(start.call, kernel, output, moves, random);
  if (const auto wrong = start.call.verdict().mismatch; wrong && declared == climber.steps) {
    ADD_FAILURE() << fmt::format("start {}, {}: {} of row {}, column {} is {}, not {} +/- {}\n{}", seed,
                                 start.text, name_of(wrong->output), wrong->row, wrong->column, wrong->got,
                                 wrong->exact, wrong->bound, spelled_out(start.call));
  }
  return ratio;
}

class Climbing : public testing::TestWithParam<Climber> {};

/// The steps that round the scores. Without one, only fp32 rounding moves the log-sum-exp, and it stays far
/// below the bound.
constexpr EnumSet<Step> kStepsInScores{Step::scaled_q, Step::approx_tanh, Step::tf32, Step::narrow_scores,
                                       Step::bf16_operands};

TEST_P(Climbing, StaysWithinTheBound) {
  const Climber& climber = GetParam();
  std::array<double, 2> worst{};
  std::array<double, 2> sum_before{};
  std::array<double, 2> sum_after{};
  for (int seed = 0; seed < trials(20); ++seed) {
    const int i = seed % 2;
    const double ratio = climb_from(climber, seed, kEvery<Output>.at(i), climber.steps);
    worst.at(i) = std::max(worst.at(i), ratio);
    sum_after.at(i) += ratio;
    sum_before.at(i) += climb_from(climber, seed, kEvery<Output>.at(i), climber.steps, 0);
  }
  std::cout << fmt::format("{}: largest error over bound {:.4f} in the output, {:.4f} in the log-sum-exp\n",
                           climber.name, worst[0], worst[1]);
  // The bound for several steps adds up their worst cases, which few inputs reach together.
  EXPECT_GT(worst[0], climber.steps.members().size() > 1 ? 0.3 : 0.5)
      << "the search on the output is too weak";
  EXPECT_GT(worst[1], (climber.steps & kStepsInScores).empty() ? 0.1 : 0.4)
      << "the search on the log-sum-exp is too weak";
  for (const int i : {0, 1})
    EXPECT_GT(sum_after.at(i), 1.5 * sum_before.at(i))
        << "the moves gain too little in the " << name_of(kEvery<Output>.at(i));
}

std::vector<Climber> climbers() {
  std::vector<Climber> all{{"plain", {}, kernels::plain},
                           {"prefill", {}, kernels::prefill},
                           {"decode", {}, kernels::decode},
                           {"model"}};
  EnumSet<Step> every_step;
  for (const Step step : kEvery<Step>) {
    all.push_back({std::string(name_of(step)), {step}});
    every_step.set(step);
  }
  all.push_back({"all_steps", every_step});
  return all;
}

INSTANTIATE_TEST_SUITE_P(Soundness, Climbing, testing::ValuesIn(climbers()),
                         [](const auto& instance) { return instance.param.name; });

TEST(Soundness, ClimbingFindsAStepThatIsNotDeclared) {
  int found = 0;
  for (int seed = 0; seed < 12; ++seed)
    found += climb_from({"", {Step::scaled_q}}, seed, Output::out, {}) > 1 ? 1 : 0;
  EXPECT_GE(found, 3);
}

}  // namespace
}  // namespace attnfuzz::oracle::test
