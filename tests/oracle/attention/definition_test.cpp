// Both oracles against values worked out by hand.
#include <gmock/gmock.h>

#include <climits>
#include <cmath>
#include <numbers>

#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {
namespace {

using std::numbers::e;
using std::numbers::ln2;
constexpr double kClose = 1e-13;

/// One head of size 4 with a scale of 1, in which key j scores `scores[j]` and V is the identity, so that a
/// row's output is its weights.
Call scoring(const std::vector<double>& scores, std::int64_t q_len = 1) {
  Call call({1, 1, 4, static_cast<int>(scores.size())}, Dtype::fp32);
  call.semantics.options.scale = 1;
  Request& request = call.add(q_len, std::ssize(scores));
  request.q.fill([](std::int64_t, int, int column) { return column == 1 ? 1 : 0; });
  request.k.fill([&](std::int64_t key, int, int) { return scores[key]; });
  aim_probes(request, 0);
  return call;
}

class Definition : public testing::TestWithParam<Precision> {
 protected:
  static Answer answer(const Call& call, const RowId& id = {}) { return call.answers({GetParam()}).at(id); }

  /// `terms` are e to each key's score.
  static void expect_terms(const Call& call, std::int64_t row, const std::vector<double>& terms,
                           double sink = 0) {
    double sum = sink;
    for (const double term : terms) sum += term;
    const Answer got = answer(call, {0, row, 0});
    for (std::size_t j = 0; j < terms.size(); ++j) {
      EXPECT_NEAR(got.out.at(j).value, terms[j] / sum, kClose) << "row " << row << ", key " << j;
    }
    EXPECT_NEAR(got.lse.value, std::log(sum), kClose) << "row " << row;
  }
};

TEST_P(Definition, Scale) {
  Call call = scoring({0, 2});
  expect_terms(call, 0, {1, std::exp(2)});
  call.semantics.options.scale.reset();
  expect_terms(call, 0, {1, e});
  call.semantics.options.scale = -1.5F;
  expect_terms(call, 0, {1, std::exp(-3)});
  call.semantics.options.scale = 0.0F;
  expect_terms(call, 0, {1, 1});
}

TEST_P(Definition, CausalMaskInBothAlignments) {
  Call call = scoring({0, 0, 0, 0}, 2);
  call.semantics.options.causal = true;
  expect_terms(call, 0, {1, 1, 1, 0});
  expect_terms(call, 1, {1, 1, 1, 1});
  call.semantics.options.alignment = Alignment::top_left;
  expect_terms(call, 0, {1, 0, 0, 0});
  expect_terms(call, 1, {1, 1, 0, 0});
}

TEST_P(Definition, Window) {
  Call call = scoring({0, 0, 0, 0, 0, 0}, 4);
  Options& options = call.semantics.options;
  options.window_left = 1;
  options.window_right = 2;
  expect_terms(call, 0, {0, 1, 1, 1, 1, 0});
  options.causal = true;
  expect_terms(call, 0, {0, 1, 1, 0, 0, 0});
  options.window_left = 0;
  expect_terms(call, 1, {0, 0, 0, 1, 0, 0});
  options.causal = false;
  options.window_left = options.window_right = INT_MAX;
  expect_terms(call, 3, {1, 1, 1, 1, 1, 1});
}

TEST_P(Definition, SoftCap) {
  Call call = scoring({2, -1e6, 1e6});
  call.semantics.options.softcap = 4;
  expect_terms(call, 0, {std::exp(4 * std::tanh(0.5)), std::exp(-4), std::exp(4)});
}

TEST_P(Definition, TemperatureStartsPastItsLength) {
  Call call = scoring({1, 0, 0, 0, 0}, 4);
  call.semantics.options.temperature_len = 2;
  expect_terms(call, 0, {e, 1, 1, 1, 1});
  expect_terms(call, 1, {e, 1, 1, 1, 1});
  expect_terms(call, 3, {std::exp(2), 1, 1, 1, 1});
}

TEST_P(Definition, AlibiCountsDistanceBothWays) {
  Call call = scoring({0, 0, 0}, 2);
  call.requests[0].slopes = {0.5};
  expect_terms(call, 0, {std::exp(-0.5), 1, std::exp(-0.5)});
  call.semantics.options.alignment = Alignment::top_left;
  expect_terms(call, 0, {1, std::exp(-0.5), std::exp(-1)});
}

TEST_P(Definition, CapThenTemperatureThenAlibiAndNoneOnTheSink) {
  Call call = scoring({0, 0, 0, 8, 0});
  call.semantics.options = {
      .window_left = 1, .scale = 0.5F, .softcap = 4, .temperature_len = 2, .sinks = {3}};
  call.requests[0].slopes = {0.25};
  expect_terms(call, 0, {0, 0, 0, std::exp(4 * std::tanh(1) * 2 - 0.25), 1}, std::exp(3));
}

TEST_P(Definition, RowWithoutKeys) {
  Call call = scoring({1, 1}, 3);
  call.semantics.options.causal = true;
  EXPECT_EQ(answer(call).lse.value, -kInfinity);
  call.semantics.conventions.empty_lse = EmptyLse::plus_infinity;
  EXPECT_EQ(answer(call).lse.value, kInfinity);
  call.semantics.options.sinks = {-2.5};
  EXPECT_EQ(answer(call).lse.value, -2.5);
  EXPECT_THAT(answer(call).out, testing::Each(testing::FieldsAre(0, 0, true)));
}

TEST_P(Definition, SinkOfMinusInfinityIsNoSink) {
  Call call = scoring({0, 1});
  call.semantics.options.sinks = {-INFINITY};
  expect_terms(call, 0, {1, e});
  EXPECT_TRUE(answer(call).out[0].judged);
}

TEST_P(Definition, LseConventions) {
  Call call = scoring({0, 0, 0, 0, 0}, 3);
  call.semantics.options = {.causal = true, .window_left = 0};
  call.requests[0].slopes = {0.5};
  const auto lse = [&](LseBase base, AlibiShift shift) {
    call.semantics.conventions = {.lse_base = base, .alibi_shift = shift};
    return answer(call, {0, 1, 0}).lse.value;
  };
  EXPECT_EQ(lse(LseBase::e, AlibiShift::none), 0);
  EXPECT_EQ(lse(LseBase::e, AlibiShift::position), 1.5);
  EXPECT_EQ(lse(LseBase::e, AlibiShift::length_difference), 1);
  EXPECT_EQ(lse(LseBase::e, AlibiShift::row), 0.5);
  EXPECT_NEAR(lse(LseBase::two, AlibiShift::row), 0.5 / ln2, kClose);
  call.semantics.options = {.window_left = 0, .window_right = 0};
  EXPECT_EQ(lse(LseBase::e, AlibiShift::position), 0);
}

TEST_P(Definition, NeighbouringHeadsShareAKvHeadOfTheirOwnRequest) {
  for (const Dtype dtype : kEvery<Dtype>) {
    Call call({6, 2, 8, 3}, dtype);
    for (const int base : {10, 20}) {
      call.add(1, 1).v.fill([&](std::int64_t, int head, int) { return base + head; });
    }
    for (const auto& [id, got] : call.answers({GetParam()})) {
      EXPECT_EQ(got.out.at(2).value, (id.request == 0 ? 10 : 20) + (id.head < 3 ? 0 : 1));
    }
  }
}

TEST_P(Definition, HiddenKeysMayHoldAnything) {
  Call call = scoring({NAN, 0, 1, INFINITY}, 4);
  call.semantics.options = {.causal = true, .window_left = 1, .scale = 1.0F};
  call.requests[0].v.set(0, 0, 1, INFINITY);
  call.requests[0].v.set(3, 0, 2, NAN);
  expect_terms(call, 2, {0, 1, e, 0});
  EXPECT_THAT(answer(call, {0, 2, 0}).out, testing::Each(testing::Field(&Element::judged, true)));
  for (const std::int64_t row : {1, 3}) {
    EXPECT_THAT(answer(call, {0, row, 0}).out,
                testing::Each(testing::FieldsAre(testing::_, kInfinity, false)));
  }
}

TEST_P(Definition, AChunkEndsAtMultiplesOfItsLength) {
  Call call = scoring({0, 0, 0, 0, 0}, 6);
  call.semantics.options.chunk = 3;
  const auto weights = [&](std::int64_t row) {
    std::vector<double> values;
    const Answers answers = call.answers({GetParam()});
    for (const Element& element : answers.at({0, row, 0}).out)
      values.push_back(std::round(6 * element.value));
    return values;
  };
  EXPECT_THAT(weights(0), testing::ElementsAre(0, 0, 0, 0, 0));
  EXPECT_THAT(weights(1), testing::ElementsAre(2, 2, 2, 0, 0));
  EXPECT_THAT(weights(4), testing::ElementsAre(0, 0, 0, 3, 3));
  call.semantics.options.causal = true;
  EXPECT_THAT(weights(4), testing::ElementsAre(0, 0, 0, 6, 0));
}

TEST_P(Definition, DescalesComeBeforeTheCapAndAfterTheWeights) {
  Call call = scoring({0, 4});
  Request& request = call.requests.front();
  request.k = request.k.as(Dtype::e4m3);
  request.v = request.v.as(Dtype::e5m2);
  request.q_descale = {0.5F};
  request.k_descale = {0.25F};
  request.v_descale = {3};
  call.semantics.options.softcap = 1;
  const Answer answer = call.answers({GetParam()}).at({});
  const double term = std::exp(std::tanh(0.5));
  EXPECT_NEAR(answer.out[1].value, 3 * term / (1 + term), kClose);
  EXPECT_NEAR(answer.lse.value, std::log(1 + term), kClose);
  EXPECT_LT(answer.out[1].bound, 1e-4);
}

INSTANTIATE_TEST_SUITE_P(Oracles, Definition, testing::ValuesIn(kEvery<Precision>),
                         [](const auto& instance) { return std::string(name_of(instance.param)); });

}  // namespace
}  // namespace attnfuzz::oracle::test
