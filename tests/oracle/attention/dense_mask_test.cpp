#include <gtest/gtest.h>

#include <cmath>

#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {
namespace {

/// Probes on 24 keys, with the causal mask written out in a dense one.
Call written_out(double masked, Dtype dtype) {
  Call call({2, 1, 16, 24}, Dtype::bf16);
  Request& request = call.add(5, 24);
  Random random(1);
  fill_normal(request, random);
  aim_probes(request, 0);
  request.bias = Tensor(dtype, 5, 2, 24);
  request.bias.fill([&](std::int64_t row, int, int key) { return key <= 19 + row ? 0 : masked; });
  return call;
}

TEST(DenseMask, EveryUsualWayToMaskIsAsSharpAsACausalMask) {
  Call causal = written_out(0, Dtype::fp32);
  causal.requests[0].bias = {};
  causal.semantics.options.causal = true;
  const Answers expected = causal.answers();
  for (const Dtype dtype : kEvery<Dtype>) {
    for (const double masked : {-kInfinity, -1e4, -1e9, -largest_finite(dtype)}) {
      for (const Precision precision : kEvery<Precision>) {
        for (const auto& [id, answer] : written_out(masked, dtype).answers({precision})) {
          EXPECT_NEAR(answer.lse.value, expected.at(id).lse.value, 1e-12);
          for (std::size_t c = 0; c < answer.out.size(); ++c) {
            const Element& want = expected.at(id).out[c];
            ASSERT_NEAR(answer.out[c].value, want.value, 1e-12) << masked;
            ASSERT_NEAR(answer.out[c].bound, want.bound, 1e-3 * want.bound) << masked;
          }
        }
      }
    }
  }
}

TEST(DenseMask, LeavesNoBoundWhereAQuotientCouldOverflow) {
  const auto bound = [](double masked, float scale, float cap) {
    Call call = written_out(masked, Dtype::fp32);
    call.semantics.options = {.scale = scale, .softcap = cap};
    return call.answers().at({0, 0, 0}).out[0].bound;
  };
  EXPECT_LT(bound(20, 1e-30F, 1e-30F), 1);
  EXPECT_LT(bound(-1e9, 1e-37F, 0), 1);
  EXPECT_EQ(bound(20, 1e-37F, 0), kInfinity);
  EXPECT_EQ(bound(-20, 1e-37F, 0), kInfinity);
  EXPECT_EQ(bound(0, 0, 1e-40F), kInfinity);
}

TEST(DenseMask, IsAddedAfterTheCapAndTheTemperature) {
  Call call({1, 1, 4, 5}, Dtype::fp32);
  call.semantics.options = {.softcap = 0.5F, .temperature_len = 2};
  Request& request = call.add(1, 5);
  aim_probes(request, 0);
  request.bias = Tensor(Dtype::fp32, 1, 1, 5);
  request.bias.set(0, 0, 2, 3);
  for (const Precision precision : kEvery<Precision>)
    EXPECT_NEAR(call.answers({precision}).at({}).lse.value, std::log(4 + std::exp(3)), 1e-12);
}

TEST(DenseMask, OnlyMinusInfinityHides) {
  for (const Precision precision : kEvery<Precision>) {
    Call call = written_out(-kInfinity, Dtype::fp32);
    Request& request = call.requests[0];
    const std::array<double, 4> fills{-kInfinity, -1e9, NAN, kInfinity};
    request.bias.fill([&](std::int64_t row, int, int key) {
      return key == 7 ? -kInfinity : row < 4 ? fills[row] : 0;
    });
    request.k.set(7, 0, 0, NAN);
    request.v.set(7, 0, 0, NAN);
    const Answers answers = call.answers({precision});
    EXPECT_EQ(answers.at({0, 0, 0}).lse.value, -kInfinity);
    EXPECT_TRUE(answers.at({0, 0, 0}).out[0].admits(0));
    EXPECT_FALSE(answers.at({0, 0, 0}).out[0].admits(1e-30));
    for (const int row : {1, 2, 3}) EXPECT_EQ(answers.at({0, row, 0}).out[0].bound, kInfinity) << row;
    EXPECT_TRUE(answers.at({0, 4, 0}).out[0].judged);
  }
}

TEST(DenseMask, AFeatureThatItMakesIdleIsNotExercised) {
  for (const double masked : {-kInfinity, -1e9, 0.0}) {
    Call call = written_out(masked, Dtype::fp32);
    call.semantics.options.causal = true;
    EXPECT_EQ(call.features().has(Feature::causal), masked == 0);
  }
}

}  // namespace
}  // namespace attnfuzz::oracle::test
