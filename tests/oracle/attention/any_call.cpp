#include "tests/oracle/attention/any_call.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <climits>
#include <cmath>

namespace attnfuzz::oracle::test {
namespace {

int below(int limit) { return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(0, limit)); }

template <class T>
T pick(std::initializer_list<T> values) {
  return values.begin()[below(static_cast<int>(values.size()))];
}

template <NamedEnum E>
E any() {
  return kEvery<E>.at(below(static_cast<int>(kEvery<E>.size())));
}

Options any_options(int heads) {
  Options options{.causal = below(2) == 1,
                  .alignment = any<Alignment>(),
                  .window_left = pick({-1, -1, 0, 3, 11, INT_MAX}),
                  .window_right = pick({-1, -1, 0, 2, 9, INT_MAX}),
                  .scale = pick<std::optional<float>>({std::nullopt, 0.0F, -0.7F, 1e-3F, 0.3F, 64.0F}),
                  .softcap = pick({0.0F, 0.0F, 0.5F, 50.0F}),
                  .temperature_len = pick({0, 0, 2, 7})};
  options.sinks.resize(pick({0, heads}));
  for (float& sink : options.sinks) sink = pick({0.5F, -3.0F, 6.0F, -900.0F, 900.0F});
  options.chunk = pick({0, 0, 0, 1, 5, 200});
  return options;
}

void quantise(const Heads& heads, Request& request) {
  const Dtype dtype = pick({Dtype::e4m3, Dtype::e5m2});
  request.k = request.k.as(dtype);
  request.v = request.v.as(dtype);
  if (below(2) == 1) request.q = request.q.as(dtype);
  for (std::vector<float>* descales : {&request.q_descale, &request.k_descale, &request.v_descale}) {
    descales->resize(pick({0, 1, heads.kv}));
    for (float& descale : *descales) descale = pick({0.3F, 1.7F, 0.002F, 40.0F});
  }
}

void add_any_request(Call& call, CallSize call_size, bool alibi, Random& random) {
  const Heads& heads = call.semantics.heads;
  const bool small = call_size == CallSize::small;
  const bool is_long = call_size == CallSize::long_rows;
  const int q_len = below(is_long ? 3 : small ? 12 : 40);
  const int kv_len =
      is_long ? 257 + below(400) : below(small ? pick({4, 20, 20, 150}) : pick({40, 140, 300}));
  Request& request = call.add(q_len, kv_len);
  request.v = Tensor(any<Dtype>(), request.kv_len, heads.kv, heads.v_size);
  fill_normal(request, random);
  for (Tensor* tensor : {&request.q, &request.k, &request.v}) {
    const double size = pick({1.0, 1.0, 1.0, 1e-5, 100.0});
    const double density = pick({1.0, 1.0, 0.3});
    tensor->fill(
        [&](std::int64_t, int, int) { return random.uniform() < density ? size * random.normal() : 0; });
  }
  if (below(4) == 3) quantise(heads, request);
  request.slopes.resize(alibi ? heads.q : 0);
  for (float& slope : request.slopes) slope = pick({0.0F, 0.01F, 0.7F, -0.2F});
  if (below(3) == 0) {
    request.bias = Tensor(any<Dtype>(), q_len, heads.q, static_cast<int>(request.kv_len));
    const double masked = pick({-kInfinity, -kInfinity, -1e4, -1e9, -3e38, -20.0});
    const double share = pick({0.2, 0.8});
    const double size = pick({0.0, 1.0, 300.0});
    request.bias.fill(
        [&](std::int64_t, int, int) { return random.uniform() < share ? masked : size * random.normal(); });
  }
  if (q_len > 3 && below(2) == 1) {
    call.rows.back().end = 1;
    call.rows.push_back({call.rows.back().request, q_len - 2, q_len});
  }
}

Call any_call(CallSize size) {
  const int kv_heads = 1 + below(2);
  const int columns = size == CallSize::tiled ? 150 : 10;
  const Heads heads{kv_heads * pick({1, 1, 2, 5}), kv_heads, 1 + below(columns), 1 + below(columns)};
  Call call(heads, any<Dtype>());
  call.semantics.options = any_options(heads.q);
  call.semantics.conventions = {any<LseBase>(), any<EmptyLse>(), any<AlibiShift>()};
  for (const Step step : every<Step>()) call.semantics.arithmetic.steps.set(step, below(5) == 4);
  Random random(below(INT_MAX));
  const bool alibi = below(2) == 1;
  for (int count = 1 + below(2); count > 0; --count) add_any_request(call, size, alibi, random);
  return call;
}

void assert_element(const Element& fast, const Element& exact, double excess, double shortfall) {
  const double wider = fast.bound / exact.bound - 1;
  const bool bounds_agree =
      fast.bound == exact.bound || (wider >= -1e-7 - shortfall && wider <= 1e-7 + excess);
  const bool values_agree = (std::isnan(exact.value) && exact.bound == kInfinity) ||
                            exact.error(fast.value) <= 0x1p-27 * exact.bound;
  const bool at_edge = exact.bound * (1 - shortfall) < std::abs(exact.value) &&
                       std::abs(exact.value) <= exact.bound * (1 + excess);
  if (bounds_agree && values_agree && (fast.judged == exact.judged || at_edge)) return;
  RC_FAIL(fmt::format("{} +/- {}, judged {}, against {} +/- {}, judged {}", fast.value, fast.bound,
                      fast.judged, exact.value, exact.bound, exact.judged));
}

}  // namespace

void for_any_call(int count, CallSize size, const std::function<void(Call&)>& check) {
  // rc::check takes its seed from the environment only.
  rc::detail::TestParams parameters;
  parameters.seed = 1;
  parameters.maxSuccess = count;
  const auto property = [&] {
    Call call = any_call(size);
    check(call);
  };
  const rc::detail::TestResult result =
      rc::detail::checkTestable(property, rc::detail::TestMetadata{}, parameters);
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
}

std::int64_t assert_agree(const Answers& fast, const Answers& exact, double excess, double shortfall) {
  RC_ASSERT(fast.size() == exact.size());
  std::int64_t judged = 0;
  for (const auto& [id, answer] : exact) {
    const Answer& other = fast.at(id);
    assert_element(other.lse, answer.lse, excess, shortfall);
    for (std::size_t c = 0; c < answer.out.size(); ++c) {
      assert_element(other.out.at(c), answer.out[c], excess, shortfall);
      judged += answer.out[c].judged && answer.out[c].value != 0 ? 1 : 0;
    }
  }
  return judged;
}

}  // namespace attnfuzz::oracle::test
