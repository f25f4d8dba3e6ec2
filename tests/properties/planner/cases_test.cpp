// Split cases: their file form, their limits, and how they are drawn and shrunk.
#include <gtest/gtest.h>

#include <algorithm>

#include "oracle/planner/rules.hpp"
#include "problem/case.hpp"
#include "properties/case_source.hpp"
#include "properties/planner/draw.hpp"
#include "tests/kernels/planner/planned.hpp"
#include "tests/support/errors.hpp"

namespace attnfuzz::planner {
namespace {

using kernels::testing::planned;

struct Zeros final : Choices {
  std::uint64_t below(std::uint64_t /*bound*/) override { return 0; }
};

std::vector<Case> drawn(int count) {
  Zeros zeros;
  DerivedChoices choices(zeros);
  std::vector<Case> cases(count);
  for (Case& c : cases) c = draw_split(choices);
  return cases;
}

Case parse(const std::string& text) {
  return parse_case(R"({"format": "attnfuzz-case", "version": 1, "split": )" + text + "}").as<Case>();
}

/// The field that the error starts with.
std::string refused_field(const std::string& members) {
  const std::string message = error_of(parse, "{" + members + "}");
  return message.substr(0, message.find(':'));
}

TEST(SplitCases, SurvivesItsFile) {
  for (const Case& c : drawn(300)) ASSERT_EQ(parse_case(case_text(c)).as<Case>(), c) << describe(c).front();
}

TEST(SplitCases, HasDefaultsAndADescription) {
  EXPECT_EQ(describe(parse(R"({"threshold": 3, "uniform": true, "cuts": [2], "padding_tokens": 1,
                               "requests": [{"scheduled": 3, "computed": 9}, {"scheduled": 4}]})"))
                .front(),
            "2 requests, scheduled [3, 4], computed [9, 0], prompt [9, 4], threshold 3, uniform, "
            "1 padding token, cut at [2]");
}

TEST(SplitCases, NamesTheFieldThatItRefuses) {
  const std::string start = R"("threshold": 1, "requests": [{"scheduled": 3})";
  EXPECT_EQ(refused_field(start + "]"), "no error");
  EXPECT_EQ(refused_field(R"("threshold": 0, "requests": [])"), "split.threshold");
  EXPECT_EQ(refused_field(start + R"(, {"scheduled": -1}])"), "split.requests[1].scheduled");
  EXPECT_EQ(refused_field(start + R"(, {"scheduled": 1, "prompt": 99999999}])"), "split.requests[1].prompt");
  EXPECT_EQ(refused_field(start + R"(, {"scheduled": 0, "computed": 1}], "reorder": true)"),
            "split.requests[1].computed");
  EXPECT_EQ(refused_field(start + R"(], "padding_tokens": 2147483647)"), "split.padding_tokens");
  EXPECT_EQ(refused_field(start + R"(], "cuts": [3])"), "split.cuts[0]");
  EXPECT_EQ(refused_field(start + R"(], "cuts": [1, 1])"), "split.cuts[1]");
  EXPECT_FALSE(is_valid(Case{.requests = std::vector<SplitRequest>(65, {kSplitLength})}));
}

TEST(DrawSplit, StartsFromOneDecode) {
  Zeros zeros;
  EXPECT_EQ(draw_split(zeros), (Case{.requests = {{1, 1, 1}}}));
}

TEST(DrawSplit, ReachesTheEdgesAndThePlannerIsRightThere) {
  int empty = 0, long_lists = 0, uniform_boundaries = 0, moved = 0, tail_cuts = 0, three_parts = 0;
  for (const Case& c : drawn(10'000)) {
    ASSERT_TRUE(is_valid(c)) << describe(c).front();
    const SplitPlan plan = planned(c);
    ASSERT_EQ(judge_split(c, plan), std::nullopt) << describe(c).front();
    ASSERT_TRUE(matches_vllm(c, plan) || (c.uniform && !c.short_extends_as_decodes)) << describe(c).front();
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

TEST(Generators, KeepSplitCasesInsideAPlannersContract) {
  for (const char* without :
       {"", R"("padding")", R"("reorder", "uniform", "prompt_phase", "micro_batches")"}) {
    const auto contract =
        parse_contract(std::string(R"({"features": ["planner"], "without": [)") + without + "]}");
    ASSERT_TRUE(parse_contract(contract_text(contract)) == contract);
    const CaseSource source(contract, 1);
    Features used;
    for (int index = 0; index < 500; ++index) {
      const auto c = source.at(index).c;
      ASSERT_TRUE(parse_case(case_text(c)) == c) << case_text(c);
      used = used | features_used(c);
    }
    EXPECT_EQ(used.text(), contract->features.text());
  }
}

template <class Fails>
Case shrunk(Case c, Fails fails) {
  for (;;) {
    const std::vector<Case> candidates = simpler_cases(c);
    EXPECT_TRUE(std::ranges::all_of(candidates, [](const Case& s) { return is_valid(s); }));
    const auto next = std::ranges::find_if(candidates, fails);
    if (next == candidates.end()) return c;
    c = *next;
  }
}

TEST(SimplerSplits, ShrinkATailCutThatKeepsItsKeysToTwoTokens) {
  const auto fails = [](const Case& c) {
    SplitPlan plan = planned(c);
    for (auto& pieces : *plan.micro_batches) {
      for (SplitPiece& piece : pieces) {
        const SplitRequest& request = c.requests[plan.order[piece.request]];
        piece.kv_len = request.computed + request.scheduled;
      }
    }
    return judge_split(c, plan).has_value();
  };
  int failures = 0;
  for (const Case& c : drawn(200)) {
    if (!fails(c)) continue;
    ++failures;
    EXPECT_EQ(describe(shrunk(c, fails)), describe(Case{.requests = {{2, 0, 0}}, .cuts = {1}}))
        << describe(c).front();
  }
  EXPECT_GT(failures, 20);
}

}  // namespace
}  // namespace attnfuzz::planner
