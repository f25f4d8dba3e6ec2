// The gradients' oracles agree with finite differences of the forward oracle, and with each other.
#include <gtest/gtest.h>

#include "support/error.hpp"
#include "tests/oracle/backward/training_call.hpp"

namespace attnfuzz::oracle::test {
namespace {

/// Crosses all the options. Up to `longest` rows and keys, in fp32 so that small steps can be stored.
TrainingCall any_training_call(Random& random, int longest) {
  const int kv_heads = 1 + random.below(2);
  const Heads heads{kv_heads * one_of(random, {1, 3}), kv_heads, 1 + random.below(longest),
                    1 + random.below(longest)};
  Call call(heads, Dtype::fp32);
  Options& options = call.semantics.options = {.causal = random.below(2) == 1};
  options.alignment = one_of(random, {Alignment::bottom_right, Alignment::top_left});
  options.window_left = one_of(random, {-1, -1, 2});
  options.window_right = one_of(random, {-1, -1, 1});
  options.chunk = one_of(random, {0, 0, 0, 3});
  options.scale = one_of<std::optional<float>>(random, {std::nullopt, -0.4F, 0.7F});
  options.softcap = one_of(random, {0.0F, 0.8F});
  options.temperature_len = one_of(random, {0, 2});
  options.sinks.assign(one_of(random, {0, heads.q}), 0.3F);
  call.semantics.conventions.lse_base = one_of(random, {LseBase::e, LseBase::two});
  const bool has_alibi = random.below(2) == 1;
  const bool has_bias = random.below(2) == 1;
  int q_len = 1 + random.below(longest);
  int kv_len = 1 + random.below(longest);
  for (int r = 0; r < 2; ++r) {
    Request& request = call.add(q_len, kv_len);
    fill_normal(request, random);
    request.slopes.assign(has_alibi ? heads.q : 0, 0.2F);
    if (has_bias) {
      request.bias = Tensor(Dtype::fp32, q_len, heads.q, kv_len);
      request.bias.fill(
          [&](std::int64_t, int, int) { return random.below(4) == 0 ? -kInfinity : random.normal(); });
    } else {
      q_len = random.below(longest);
      kv_len = random.below(longest);
    }
  }
  TrainingCall training(std::move(call), random, random.below(2) == 1);
  if (has_bias) training.dmask.emplace();
  return training;
}

/// The function whose gradient the backward pass gives: Σ dO·O + Σ dLSE·LSE.
double loss_of(const TrainingCall& training) {
  double loss = 0;
  for (const auto& [id, answer] : training.call.answers({Precision::cpu})) {
    for (int c = 0; c < std::ssize(answer.out); ++c)
      loss += training.dout[id.request].at(id.row, id.head, c) * answer.out[c].value;
    const Tensor& dlse = training.dlse[id.request];
    if (dlse.view().data != nullptr && std::isfinite(answer.lse.value))
      loss += dlse.at(id.row, id.head, 0) * answer.lse.value;
  }
  return loss;
}

/// `change` stores a number in the input, and returns what was really stored.
double central_difference(TrainingCall training, double at,
                          const std::function<double(TrainingCall&, double)>& change) {
  constexpr double kStep = 0x1p-13;
  const double above = change(training, at + kStep);
  const double high = loss_of(training);
  const double below = change(training, at - kStep);
  return (high - loss_of(training)) / (above - below);
}

TEST(Gradients, AgreeWithFiniteDifferences) {
  std::map<Output, int> large;
  for (int seed = 0; seed < 150; ++seed) {
    Random random(seed);
    const TrainingCall training = any_training_call(random, 5);
    const backward::Gradients gradients = training.gradients();
    const auto expect = [&](Output output, std::int64_t index, double difference) {
      EXPECT_NEAR(gradients[output].values[index], difference, 1e-5 * (1 + std::abs(difference)))
          << name_of(output) << " with seed " << seed;
      large[output] += std::abs(difference) > 0.01 ? 1 : 0;
    };
    for (const auto& entry : {std::pair{Output::dq, &Request::q},
                              {Output::dk, &Request::k},
                              {Output::dv, &Request::v},
                              {Output::dmask, &Request::bias}}) {
      const backward::Bounded& exact = gradients[entry.first];
      if (exact.values.empty()) continue;
      const std::int64_t token = random.below(static_cast<int>(exact.tokens));
      const int head = random.below(exact.heads);
      const int column = random.below(static_cast<int>(exact.columns));
      const auto place = training.with_problem(
          [&](const auto& problem) { return backward::locate(problem, entry.first, token); });
      const double at = (training.call.requests[place.first].*entry.second).at(place.second, head, column);
      const auto change = [&](TrainingCall& changed, double value) -> double {
        Tensor& tensor = changed.call.requests[place.first].*entry.second;
        tensor.set(place.second, head, column, value);
        return tensor.at(place.second, head, column);
      };
      expect(entry.first, exact.index(token, head, column),
             std::isinf(at) ? 0 : central_difference(training, at, change));
    }
    if (training.call.semantics.options.sinks.empty()) continue;
    expect(Output::dsinks, 0,
           central_difference(training, 0.3F, [](TrainingCall& changed, double value) -> double {
             return changed.call.semantics.options.sinks[0] = static_cast<float>(value);
           }));
  }
  for (const Output output : backward::kGradientOutputs) EXPECT_GE(large[output], 10) << name_of(output);
}

/// The values must differ by a vanishing part of the bound. Returns how many are large enough to be judged.
int expect_same_gradients(const backward::Gradients& a, const backward::Gradients& b, int seed) {
  int judged = 0;
  for (const Output output : backward::kGradientOutputs) {
    for (std::int64_t n = 0; n < std::ssize(a[output].values); ++n) {
      const Element one = a[output].at(n);
      const Element other = b[output].at(n);
      judged += one.judged && one.value != 0 ? 1 : 0;
      if (std::abs(one.value - other.value) <= 0x1p-22 * one.bound &&
          std::abs(one.bound - other.bound) <= 1e-3 * one.bound)
        continue;
      ADD_FAILURE() << name_of(output) << " " << n << " with seed " << seed << ": " << one.value << " +/- "
                    << one.bound << " against " << other.value << " +/- " << other.bound;
      return judged;
    }
  }
  return judged;
}

TEST(Gradients, InFp64AgreeWithMultiprecision) {
  int judged = 0;
  for (int seed = 0; seed < 40; ++seed) {
    Random random(seed);
    TrainingCall training = any_training_call(random, seed % 8 == 0 ? 30 : 9);
    if (training.dmask) training.dmask = {seed % 2 == 0, seed % 3 == 0, seed % 5 == 0, seed % 7 == 0};
    judged += expect_same_gradients(training.gradients(), training.gradients({Precision::exact}), seed);
  }
  EXPECT_GT(judged, 5000);
}

TEST(Gradients, OnTheGpuAgreeWithTheCpu) {
  int judged = 0;
  for (int seed = 0; seed < 40; ++seed) {
    Random random(seed);
    const TrainingCall training = any_training_call(random, seed % 4 == 0 ? 570 : 70);
    std::optional<backward::Gradients> on_gpu;
    try {
      on_gpu = training.gradients({Precision::gpu});
    } catch (const Error& error) {
      if (seed == 0) GTEST_SKIP() << error.what();
      throw;
    }
    judged += expect_same_gradients(training.gradients(), *on_gpu, seed);
  }
  EXPECT_GT(judged, 5000);
}

}  // namespace
}  // namespace attnfuzz::oracle::test
