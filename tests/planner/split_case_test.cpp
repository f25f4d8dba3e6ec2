// Split cases: their file form, their limits, and how they are drawn and shrunk.
#include <gtest/gtest.h>

#include <algorithm>

#include "oracle/planner/rules.hpp"
#include "planned.hpp"
#include "properties/planner/draw.hpp"

namespace attnfuzz {
namespace {

using kernels::testing::planned;

struct Zeros final : Choices {
  std::uint64_t below(std::uint64_t /*bound*/) override { return 0; }
};

std::vector<planner::Case> drawn(int count) {
  Zeros zeros;
  DerivedChoices choices(zeros);
  std::vector<planner::Case> cases(count);
  for (planner::Case& c : cases) c = draw_split(choices);
  return cases;
}

planner::Case parse(const std::string& text) { return read_split(Field(*parse_json(text), "split")); }

/// The field that the complaint starts with.
std::string refused_field(const std::string& members) {
  try {
    parse("{" + members + "}");
  } catch (const Error& error) {
    const std::string message = error.what();
    return message.substr(0, message.find(':'));
  }
  return "none";
}

TEST(planner::Case, SurvivesItsFile) {
  for (const planner::Case& c : drawn(300)) ASSERT_EQ(parse(pretty(split_json(c))), c) << describe(c);
}

TEST(planner::Case, HasDefaultsAndADescription) {
  EXPECT_EQ(describe(parse(R"({"threshold": 3, "uniform": true, "cuts": [2], "padding_tokens": 1,
                               "requests": [{"scheduled": 3, "computed": 9}, {"scheduled": 4}]})")),
            "2 requests, scheduled [3, 4], computed [9, 0], prompt [9, 4], threshold 3, uniform, "
            "1 padding token, cut at [2]");
}

TEST(planner::Case, NamesTheFieldThatItRefuses) {
  const std::string start = R"("threshold": 1, "requests": [{"scheduled": 3})";
  EXPECT_EQ(refused_field(start + "]"), "none");
  EXPECT_EQ(refused_field(R"("threshold": 0, "requests": [])"), "split.threshold");
  EXPECT_EQ(refused_field(start + R"(, {"scheduled": -1}])"), "split.requests[1].scheduled");
  EXPECT_EQ(refused_field(start + R"(, {"scheduled": 1, "prompt": 99999999}])"), "split.requests[1].prompt");
  EXPECT_EQ(refused_field(start + R"(, {"scheduled": 0, "computed": 1}], "reorder": true)"),
            "split.requests[1].computed");
  EXPECT_EQ(refused_field(start + R"(], "padding_tokens": 2147483647)"), "split.padding_tokens");
  EXPECT_EQ(refused_field(start + R"(], "cuts": [3])"), "split.cuts[0]");
  EXPECT_EQ(refused_field(start + R"(], "cuts": [1, 1])"), "split.cuts[1]");
  EXPECT_FALSE(is_valid(planner::Case{.requests = std::vector<SplitRequest>(65, {planner::kSplitLength})}));
}

TEST(DrawSplit, StartsFromOneDecode) {
  Zeros zeros;
  EXPECT_EQ(draw_split(zeros), (planner::Case{.requests = {{1, 1, 1}}}));
}

TEST(DrawSplit, ReachesTheEdgesAndThePlannerIsRightThere) {
  int empty = 0, long_lists = 0, uniform_boundaries = 0, moved = 0, tail_cuts = 0, three_parts = 0;
  for (const planner::Case& c : drawn(10'000)) {
    ASSERT_TRUE(is_valid(c)) << describe(c);
    const SplitPlan plan = planned(c);
    ASSERT_EQ(oracle::judge_split(c, plan), std::nullopt) << describe(c);
    ASSERT_TRUE(oracle::matches_vllm(c, plan) || (c.uniform && !c.short_extends_as_decodes)) << describe(c);
    empty += c.requests.empty();
    long_lists += c.requests.size() > 256;
    uniform_boundaries +=
        plan.decodes.requests > 1 && plan.decodes.requests < plan.three_way->decodes.requests;
    moved += !std::ranges::is_sorted(plan.order);
    three_parts +=
        std::min({plan.decodes.tokens, plan.three_way->extends.tokens, plan.three_way->prefills.tokens}) > 0;
    const auto& first = plan.micro_batches->front();
    tail_cuts +=
        !first.empty() && first.back().q_len < c.requests[plan.order[first.back().request]].scheduled;
  }
  EXPECT_GT(std::min(empty, long_lists), 10);
  EXPECT_GT(std::min({uniform_boundaries, moved, tail_cuts, three_parts}), 300);
}

template <class Fails>
planner::Case shrunk(planner::Case c, Fails fails) {
  for (;;) {
    const std::vector<planner::Case> candidates = simpler_splits(c);
    EXPECT_TRUE(std::ranges::all_of(candidates, [](const planner::Case& s) { return is_valid(s); }));
    const auto next = std::ranges::find_if(candidates, fails);
    if (next == candidates.end()) return c;
    c = *next;
  }
}

TEST(SimplerSplits, ShrinkATailCutThatKeepsItsKeysToTwoTokens) {
  const auto fails = [](const planner::Case& c) {
    SplitPlan plan = planned(c);
    for (auto& pieces : *plan.micro_batches) {
      for (SplitPiece& piece : pieces) {
        const SplitRequest& request = c.requests[plan.order[piece.request]];
        piece.kv_len = request.computed + request.scheduled;
      }
    }
    return oracle::judge_split(c, plan).has_value();
  };
  int failures = 0;
  for (const planner::Case& c : drawn(200)) {
    if (!fails(c)) continue;
    ++failures;
    EXPECT_EQ(describe(shrunk(c, fails)), describe(planner::Case{.requests = {{2, 0, 0}}, .cuts = {1}}))
        << describe(c);
  }
  EXPECT_GT(failures, 20);
}

}  // namespace
}  // namespace attnfuzz
