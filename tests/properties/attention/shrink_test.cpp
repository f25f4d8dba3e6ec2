#include "properties/shrink.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "harness/worker/interrupt.hpp"
#include "problem/attention/describe.hpp"
#include "problem/attention/features_used.hpp"
#include "problem/attention/shapes.hpp"
#include "tests/properties/attention/contracts.hpp"

namespace attnfuzz::attention {
namespace {

using Trigger = std::function<bool(const Call&, const Request&)>;

Outcome outcome_of(const Case& c, const Trigger& trigger) {
  for (const Call& call : c.calls) {
    for (const Request& request : call.requests) {
      if (trigger(call, request)) return {Failure{Fault::wrong_output}};
    }
  }
  return {};
}

struct Smallest {
  Case smallest;
  Failure failure;
  bool finished;
};

/// Calls shrink(), with attention's own type for the cases.
Smallest shrink_calls(const Case& start, const Failure& failure, const Contract& contract,
                      const std::function<Outcome(const Case&)>& run) {
  const Shrunk shrunk =
      shrink(start, failure, contract, [&](const attnfuzz::Case& c) { return run(c.as<Case>()); });
  return {shrunk.smallest.as<Case>(), shrunk.failure, shrunk.finished};
}

/// Shrinks the first few generated cases that show the fault, and expects each to end as `smallest`.
void expect_shrinks_to(const std::string& smallest, const Trigger& trigger) {
  const Contract contract = general_contract();
  const CaseSource source(contract, 11);
  for (int index = 50, shrunk = 0; shrunk < 12; ++index) {
    const Case c = case_at(source, index);
    if (!outcome_of(c, trigger).failure) continue;
    const Smallest result = shrink_calls(c, {Fault::wrong_output}, contract, [&](const Case& candidate) {
      EXPECT_TRUE(is_valid(candidate) && !violation(contract, candidate));
      return outcome_of(candidate, trigger);
    });
    ASSERT_EQ(result.smallest.calls.size(), 1U);
    EXPECT_EQ(describe(result.smallest.calls.front()), smallest) << case_text(result.smallest);
    EXPECT_TRUE(result.finished);
    ++shrunk;
  }
}

TEST(Shrink, FollowsAnExcessErrorIntoAWrongOutputButNotBack) {
  const Case start{{{.heads = {1, 1, 64, 64}, .requests = {{.q_len = 1, .kv_len = 4000}}}}};
  const Smallest shrunk =
      shrink_calls(start, {Fault::excess_error}, general_contract(), [](const Case& c) -> Outcome {
        const int keys = extents_of(c.calls).max_kv_len;
        if (keys < 40) return {};
        return {Failure{keys > 3000 ? Fault::excess_error : Fault::wrong_output}};
      });
  EXPECT_EQ(shrunk.failure.fault, Fault::wrong_output);
  EXPECT_EQ(extents_of(shrunk.smallest.calls).max_kv_len, 40);
  EXPECT_FALSE(Outcome{Failure{Fault::excess_error}}.shows(Fault::wrong_output));
}

TEST(Shrink, FindsTheEdgeOfALength) {
  expect_shrinks_to("1 request, q_len 3, kv_len 34, 1 head of 64, bf16, causal",
                    [](const Call& call, const Request& r) {
                      return call.options.causal && r.q_len >= 3 && r.kv_len > 33;
                    });
}

TEST(Shrink, KeepsARemainder) {
  expect_shrinks_to("1 request, q_len 1, kv_len 65, 1 head of 64, bf16", [](const Call&, const Request& r) {
    return r.q_len > 0 && r.kv_len > 64 && r.kv_len % 64 == 1;
  });
}

TEST(Shrink, KeepsOnlyTheFeaturesNeeded) {
  expect_shrinks_to("1 request, q_len 1, kv_len 1, 2 query and 1 KV heads of 64, bf16, window 0, sinks",
                    [](const Call& call, const Request& r) {
                      return r.q_len > 0 && r.kv_len > 0 && call.heads.group() > 1 &&
                             call.options.window_left >= 0 && !call.options.sinks.empty();
                    });
}

TEST(Shrink, BlamesSharedKeysOnlyIfAKvHeadForEachQueryHeadPasses) {
  expect_shrinks_to(
      "1 request, q_len 1, kv_len 1, 2 heads of 64, bf16",
      [](const Call& call, const Request& r) { return r.q_len > 0 && r.kv_len > 0 && call.heads.q > 1; });
}

TEST(Shrink, ShortensEachOfTwoCallsThatAreBothNeeded) {
  const Case start{
      {Call{.requests = {{.q_len = 1, .kv_len = 300}}}, Call{.requests = {{.q_len = 40, .kv_len = 2}}}}};
  const Smallest result = shrink_calls(start, {Fault::crash}, general_contract(), [](const Case& c) {
    const bool grows = extents_of(c.calls.back()).max_q_len >= extents_of(c.calls.front()).max_q_len + 8;
    return grows ? Outcome{Failure{Fault::crash}} : Outcome{};
  });
  EXPECT_TRUE(result.finished);
  EXPECT_EQ(extents_of(result.smallest.calls).max_q_len, 9);
  EXPECT_EQ(extents_of(result.smallest.calls).max_kv_len, 1);
}

TEST(Shrink, KeepsTheKindOfFailure) {
  const Case start{{Call{.requests = {{.q_len = 1, .kv_len = 100}}}}};
  const Smallest result = shrink_calls(start, {Fault::crash}, general_contract(), [](const Case& c) {
    return Outcome{Failure{extents_of(c.calls).max_kv_len >= 40 ? Fault::crash : Fault::wrong_output}};
  });
  EXPECT_EQ(result.smallest.calls.front().requests.front().kv_len, 40);
}

TEST(Shrink, EndsOnAFaultThatNeedsTheLargestWindow) {
  const Case start{{Call{.options = {.window_left = INT32_MAX}, .requests = {{.q_len = 5, .kv_len = 9}}}}};
  const Smallest result = shrink_calls(start, {Fault::error}, general_contract(), [](const Case& c) {
    return c.calls.front().options.window_left == INT32_MAX ? Outcome{Failure{Fault::error}} : Outcome{};
  });
  EXPECT_TRUE(result.finished);
  EXPECT_EQ(result.smallest.calls.front().requests.front().kv_len, 1);
}

TEST(Shrink, KeepsItsProgressWhenInterrupted) {
  const Case start{{Call{.requests = {{.q_len = 50, .kv_len = 100}}}}};
  int runs = 0;
  const Smallest result = shrink_calls(start, {Fault::crash}, general_contract(), [&](const Case& c) {
    if (++runs == 12) throw Interrupted{};
    return extents_of(c.calls).max_kv_len > 30 ? Outcome{Failure{Fault::crash}} : Outcome{};
  });
  EXPECT_FALSE(result.finished);
  EXPECT_LT(work_of(result.smallest), work_of(start));
}

}  // namespace
}  // namespace attnfuzz::attention
