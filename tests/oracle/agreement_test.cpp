// The fp64 oracle against the multiprecision one, with all options crossed.
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <climits>
#include <cmath>

#include "tests/oracle/call.hpp"

namespace attnfuzz::oracle::test {
namespace {

int below(int limit) { return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(0, limit)); }

template <class T>
T one_of(std::initializer_list<T> values) {
  return values.begin()[below(static_cast<int>(values.size()))];
}

template <NamedEnum E>
E any() {
  return kEvery<E>.at(below(static_cast<int>(kEvery<E>.size())));
}

Options any_options(int heads) {
  Options options{.causal = below(2) == 1,
                  .alignment = any<Alignment>(),
                  .window_left = one_of({-1, -1, 0, 3, 11, INT_MAX}),
                  .window_right = one_of({-1, -1, 0, 2, 9, INT_MAX}),
                  .scale = one_of<std::optional<float>>({std::nullopt, 0.0F, -0.7F, 1e-3F, 0.3F, 64.0F}),
                  .softcap = one_of({0.0F, 0.0F, 0.5F, 50.0F}),
                  .temperature_len = one_of({0, 0, 2, 7})};
  options.sinks.resize(one_of({0, heads}));
  for (float& sink : options.sinks) sink = one_of({0.5F, -3.0F, 6.0F, -900.0F, 900.0F});
  return options;
}

void add_any_request(Call& call, bool alibi, Random& random) {
  const Heads& heads = call.semantics.heads;
  const int q_len = below(12);
  Request& request = call.add(q_len, below(one_of({4, 20, 20, 150})));
  request.v = Tensor(any<Dtype>(), request.kv_len, heads.kv, heads.v_size);
  fill_normal(request, random);
  for (Tensor* tensor : {&request.q, &request.k, &request.v}) {
    const double size = one_of({1.0, 1.0, 1.0, 1e-5, 100.0});
    const double density = one_of({1.0, 1.0, 0.3});
    tensor->fill(
        [&](std::int64_t, int, int) { return random.uniform() < density ? size * random.normal() : 0; });
  }
  request.slopes.resize(alibi ? heads.q : 0);
  for (float& slope : request.slopes) slope = one_of({0.0F, 0.01F, 0.7F, -0.2F});
  if (below(3) == 0) {
    request.bias = Tensor(any<Dtype>(), q_len, heads.q, static_cast<int>(request.kv_len));
    const double masked = one_of({-kInfinity, -kInfinity, -1e4, -1e9, -3e38, -20.0});
    const double share = one_of({0.2, 0.8});
    const double size = one_of({0.0, 1.0, 300.0});
    request.bias.fill(
        [&](std::int64_t, int, int) { return random.uniform() < share ? masked : size * random.normal(); });
  }
  if (q_len > 3 && below(2) == 1) {
    call.rows.back().end = 1;
    call.rows.push_back({call.rows.back().request, q_len - 2, q_len});
  }
}

Call any_call() {
  const int kv_heads = 1 + below(2);
  const Heads heads{kv_heads * one_of({1, 1, 2, 5}), kv_heads, 1 + below(10), 1 + below(10)};
  Call call(heads, any<Dtype>());
  call.semantics.options = any_options(heads.q);
  call.semantics.conventions = {any<LseBase>(), any<EmptyLse>(), any<AlibiShift>()};
  for (const Step step : kEvery<Step>) call.semantics.arithmetic.steps.set(step, below(5) == 4);
  Random random(below(INT_MAX));
  const bool alibi = below(2) == 1;
  for (int count = 1 + below(2); count > 0; --count) add_any_request(call, alibi, random);
  return call;
}

/// The fp64 oracle's error must vanish beside the bound.
void assert_agree(const Element& fast, const Element& exact) {
  const bool bounds_agree = fast.bound == exact.bound || std::abs(fast.bound / exact.bound - 1) <= 1e-7;
  if (bounds_agree && fast.judged == exact.judged && exact.error(fast.value) <= 0x1p-27 * exact.bound) return;
  RC_FAIL(fmt::format("fp64 gives {} +/- {}, judged {}; multiprecision {} +/- {}, judged {}", fast.value,
                      fast.bound, fast.judged, exact.value, exact.bound, exact.judged));
}

TEST(Agreement, Fp64MatchesMultiprecisionInValuesAndBounds) {
  std::int64_t judged = 0;
  const auto property = [&] {
    const Call call = any_call();
    const Answers fast = call.answers();
    const Answers exact = call.answers({Precision::exact});
    RC_ASSERT(fast.size() == exact.size());
    for (const auto& [id, answer] : exact) {
      assert_agree(fast.at(id).lse, answer.lse);
      for (std::size_t c = 0; c < answer.out.size(); ++c) {
        assert_agree(fast.at(id).out.at(c), answer.out[c]);
        judged += answer.out[c].judged && answer.out[c].value != 0 ? 1 : 0;
      }
    }
  };
  // rc::check takes its seed from the environment only.
  rc::detail::TestParams parameters;
  parameters.seed = 1;
  parameters.maxSuccess = 300;
  const rc::detail::TestResult result =
      rc::detail::checkTestable(property, rc::detail::TestMetadata{}, parameters);
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
  EXPECT_GT(judged, 10'000);
}

}  // namespace
}  // namespace attnfuzz::oracle::test
