// The planner against both models on all small batches, and what it refuses.
#include <gtest/gtest.h>

#include <algorithm>

#include "attnfuzz/kernels/mixed.hpp"
#include "oracle/planner/rules.hpp"
#include "tests/kernels/planner/planned.hpp"

namespace attnfuzz::kernels::testing {
namespace {

/// Calls `visit` with every list of up to `most` requests of these kinds.
template <class Visit>
void for_each_batch(const std::vector<SplitRequest>& kinds, int most, planner::Case& c, Visit& visit) {
  visit(c);
  if (most == 0) return;
  for (const SplitRequest& kind : kinds) {
    if (::testing::Test::HasFailure()) return;
    c.requests.push_back(kind);
    for_each_batch(kinds, most - 1, c, visit);
    c.requests.pop_back();
  }
}

/// Where vLLM takes equal lengths for decodes without looking at the prompts.
bool vllm_overlooks_a_prompt(const planner::Case& c, const SplitPlan& theirs) {
  return c.uniform && !c.short_extends_as_decodes && theirs.prefills.requests == 0 &&
         std::ranges::any_of(c.requests,
                             [](const auto& r) { return r.scheduled > 0 && r.computed < r.prompt; });
}

void expect_right(const planner::Case& c) {
  const SplitPlan ours = planned(c);
  const SplitPlan theirs = vllm_plan(c);
  const bool overlooks = vllm_overlooks_a_prompt(c, theirs);
  ASSERT_EQ(judge_split(c, ours), std::nullopt) << describe(c).front();
  ASSERT_EQ(matches_vllm(c, ours), !overlooks) << describe(c).front();
  ASSERT_EQ(judge_split(c, theirs).has_value(), overlooks) << describe(c).front();
}

TEST(AllSmallBatches, InEveryMode) {
  int cases = 0;
  auto visit = [&](const planner::Case& c) {
    if (!is_valid(c)) return;
    expect_right(c);
    ++cases;
  };
  for (const int threshold : {1, 2}) {
    std::vector<SplitRequest> kinds = {{0, 0, 0}, {0, 5, 9}};
    for (int q = 1; q <= threshold + 1; ++q) kinds.insert(kinds.end(), {{q, 5, 5}, {q, 5, 5 + q}, {q, 0, q}});
    for (int modes = 0; modes < 8; ++modes) {
      planner::Case c{threshold, (modes & 1) != 0, (modes & 2) != 0, (modes & 4) != 0, {}, modes % 3};
      for_each_batch(kinds, 4, c, visit);
    }
  }
  EXPECT_EQ(cases, 138'792);
}

TEST(AllSmallBatches, WithEverySetOfCuts) {
  int cases = 0;
  auto visit = [&](planner::Case c) {
    const int places = static_cast<int>(c.real_tokens()) + c.padding_tokens - 1;
    for (int set = 0; set < 1 << places; ++set, ++cases) {
      c.cuts.clear();
      for (int place = 0; place < places; ++place) {
        if ((set >> place & 1) != 0) c.cuts.push_back(place + 1);
      }
      expect_right(c);
    }
  };
  for (const bool reorder : {false, true}) {
    planner::Case c{.reorder = reorder, .padding_tokens = 2};
    for_each_batch({{0, 0, 0}, {1, 7, 7}, {2, 0, 2}, {3, 4, 9}}, 3, c, visit);
  }
  EXPECT_EQ(cases, 14'464);
}

TEST(Planner, ThresholdFollowsSpeculation) {
  EXPECT_EQ(decode_threshold(1, 0).value, 1);
  EXPECT_EQ(decode_threshold(1, 3).value, 4);
  EXPECT_EQ(decode_threshold(1, 3, true).value, 7);
  EXPECT_EQ(decode_threshold(128, 3, true).value, 128);
  EXPECT_EQ(decode_threshold(0, 3).status.reason, "base is 0, below 1");
  EXPECT_EQ(decode_threshold(1, -1).status.reason, "speculative_tokens is -1, below 0");
  EXPECT_FALSE(decode_threshold(1, 1 << 30, true).ok());
}

TEST(Planner, MicroBatchesListOnlyThePaddingBetweenTheirRequests) {
  const auto batches =
      cut_batch(Numbers{0, 2, 0, 3, 0}, Numbers{0, 9, 0, 3, 0}, Numbers{1, 1, 4, 6}, 2).value;
  ASSERT_EQ(batches.size(), 5);
  EXPECT_EQ(batches[0].requests, (Range{1, 2}));
  EXPECT_EQ(batches[1].q_lens, Numbers{});
  EXPECT_EQ(batches[2].q_lens, (Numbers{1, 0, 2}));
  EXPECT_EQ(batches[2].kv_lens, (Numbers{9, 0, 2}));
  EXPECT_EQ(batches[3].requests, (Range{3, 4}));
  EXPECT_EQ(batches[4].tokens, (Range{6, 7}));
  EXPECT_EQ(batches[4].q_lens, Numbers{});
}

TEST(Planner, AddsAndDropsTheQueryAxis) {
  const QueryAxes axes = add_query_axis({8, 100}, Numbers{2, 2, 2, 0}).value;
  EXPECT_EQ(std::tuple(axes.requests, axes.q_len, axes.request_stride, axes.token_stride),
            std::tuple(4, 2, 200, 100));
  const auto dropped = [](QueryAxes from) {
    const TokenAxis packed = drop_query_axis(from).value;
    return Numbers{packed.tokens, static_cast<int>(packed.token_stride)};
  };
  EXPECT_EQ(dropped(axes), (Numbers{8, 100}));
  EXPECT_EQ(dropped({3, 1, 50, 7}), (Numbers{3, 50}));
  EXPECT_EQ(dropped({1, 3, 50, 7}), (Numbers{3, 7}));
  EXPECT_TRUE(add_query_axis({}, {}).ok());
}

TEST(Planner, RefusesToReshapeWhatOnlyDivides) {
  EXPECT_EQ(add_query_axis({4, 1}, Numbers{1, 3}).status.reason,
            "q_lens[0] is 1, but the tokens come to 2 each");
  EXPECT_EQ(add_query_axis({6, 1}, Numbers{2, 0, 2}).status.reason,
            "q_lens[1] is 0, but the tokens come to 2 each");
  EXPECT_EQ(add_query_axis({4, 1}, Numbers{2, 0, 2}).status.reason,
            "4 tokens do not divide among a batch of 3");
  EXPECT_FALSE(add_query_axis({6, 1}, Numbers{2, 2}).ok());
  EXPECT_FALSE(add_query_axis({1, 1}, {}).ok());
  EXPECT_FALSE(add_query_axis({-2, 1}, Numbers{0}).ok());
  EXPECT_FALSE(add_query_axis({2, 1}, Numbers{-2}).ok());
  EXPECT_FALSE(add_query_axis({2, INT64_MAX}, Numbers{2}).ok());
  EXPECT_EQ(drop_query_axis({2, 2, 30, 10}).status.reason,
            "request_stride is 30, not q_len times token_stride");
  EXPECT_FALSE(drop_query_axis({2, 2, 21, 10}).ok());
  EXPECT_FALSE(drop_query_axis({1 << 16, 1 << 15, 1 << 15, 1}).ok());
  EXPECT_FALSE(drop_query_axis({-1, 1}).ok());
  EXPECT_FALSE(drop_query_axis({1, -1}).ok());
}

TEST(Planner, RefusesImpossibleSchedules) {
  const Numbers two = {1, 2};
  const Numbers negative = {1, -2};
  const Numbers huge = {1, INT32_MAX};
  const auto reason = [](const Schedule& schedule, int threshold = 1) {
    std::string first = plan_batch(schedule, {threshold}, true).status.reason;
    EXPECT_EQ(reorder_batch(schedule, threshold).status.reason, first);
    EXPECT_EQ(split_batch(schedule, {threshold}).status.reason, first);
    EXPECT_EQ(split_three_ways(schedule, threshold).status.reason, first);
    return first;
  };
  EXPECT_EQ(reason({two, two, two}, 0), "threshold is 0, below 1");
  EXPECT_EQ(reason({negative, two, two}), "scheduled[1] is -2, below 0");
  EXPECT_EQ(reason({two, {}, two}), "computed has 0 entries for a batch of 2");
  EXPECT_EQ(reason({two, two, negative}), "prompt[1] is -2, below 0");
  EXPECT_EQ(reason({two, two, two, -1}), "padding_tokens is -1, below 0");
  EXPECT_EQ(reason({huge, two, two}), "scheduled and the padding come to 2147483648 tokens, past 2^31 - 1");
  EXPECT_EQ(reason({two, huge, two}), "computed[1] is 2147483647, which takes kv_len past 2^31 - 1");
}

TEST(Planner, RefusesImpossibleSlices) {
  const Numbers two = {1, 2};
  EXPECT_EQ(plan_batch({two, two, two}, {}, false, Numbers{2, 1}).status.reason,
            "cuts[1] is 1, outside 2 to 3");
  EXPECT_EQ(cut_batch(two, two, Numbers{4}).status.reason, "cuts[0] is 4, outside 0 to 3");
  EXPECT_EQ(cut_batch(two, Numbers{1, 1}, {}).status.reason, "kv_lens[1] is 1, below its q_len");
  EXPECT_EQ(slice_tokens(two, two, {2, 4}).status.reason, "tokens from 2 up to 4 are not a range within 3");
  EXPECT_FALSE(slice_tokens(two, {}, {0, 1}).ok());
  EXPECT_FALSE(slice_tokens(two, two, {0, 1}, -1).ok());
  EXPECT_EQ(slice_requests(Numbers{0, 2, 1}, {0, 1}).status.reason, "cu_seqlens[2] is 1, below 2");
  EXPECT_FALSE(slice_requests({}, {}).ok());
  for (const Range range : {Range{-1, 1}, Range{1, 0}, Range{0, 2}})
    EXPECT_FALSE(slice_requests(two, range).ok());
}

/// Such as "d0-2 p2-3".
std::string runs_of(const Numbers& starts, const Numbers& kv_lens, MixedOptions options = {}) {
  const auto [status, plan] = plan_mixed(starts, kv_lens, options);
  std::string text = status.reason;
  for (const MixedRun& run : plan.runs) {
    text += text.empty() ? "" : " ";
    text += (run.decodes ? 'd' : 'p') + std::to_string(run.requests.begin) + "-" +
            std::to_string(run.requests.end);
  }
  return text;
}

TEST(PlanMixed, MakesFewRuns) {
  EXPECT_EQ(runs_of({0}, {}), "");
  EXPECT_EQ(runs_of({0, 1, 1, 2, 7, 7, 12}, {9, 9, 9, 9, 9, 9}), "d0-3 p3-6");
  EXPECT_EQ(runs_of({0, 5, 7, 12}, {9, 9, 9}, {.threshold = 2}), "p0-1 d1-2 p2-3");
  EXPECT_EQ(runs_of({0, 1, 6, 7, 12, 13}, {50, 9, 8, 9, 70}, {.max_decode_runs = 2}), "d0-1 p1-4 d4-5");
}

TEST(PlanMixed, RefusesImpossibleLengths) {
  EXPECT_EQ(runs_of({0, 2, 1}, {1, 1}), "cu_seqlens_q[2] is 1, below 2");
  EXPECT_EQ(runs_of({0, 2}, {1, 1}), "kv_lens has 2 entries for a batch of 1");
  EXPECT_EQ(runs_of({0, 2}, {1}, {.threshold = 0}), "threshold is 0, below 1");
  EXPECT_EQ(runs_of({0, 2}, {1}, {.max_decode_runs = 0}), "max_decode_runs is 0, below 1");
}

}  // namespace
}  // namespace attnfuzz::kernels::testing
