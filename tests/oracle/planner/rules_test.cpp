// Each rule of the model fails a plan that breaks it alone, and planners unlike vLLM's pass.
#include "oracle/planner/rules.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <numeric>
#include <random>

namespace attnfuzz::planner {
namespace {

constexpr SplitRequest kPadding = {0, 0, 0};
constexpr SplitRequest running(int q_len) { return {q_len, 10, 10}; }
constexpr SplitRequest mid_prompt(int q_len) { return {q_len, 10, 20}; }
constexpr SplitRequest fresh(int q_len) { return {q_len, 0, q_len}; }

std::string broken_rule(const Case& c, const SplitPlan& plan) {
  const std::string message = judge_split(c, plan).value_or("none");
  return message.substr(0, message.find(':'));
}

/// With its counts right.
SplitPlan plan_with(const Case& c, std::vector<int> order, int decodes) {
  SplitPlan plan{std::move(order)};
  for (int slot = 0; slot < std::ssize(plan.order); ++slot) {
    SplitPart& part = slot < decodes ? plan.decodes : plan.prefills;
    part = {part.requests + 1, part.tokens + c.requests[plan.order[slot]].scheduled};
  }
  return plan;
}

std::string broken_rule(const Case& c, std::vector<int> order, int decodes) {
  return broken_rule(c, plan_with(c, std::move(order), decodes));
}

Case ordinary() {
  return {.threshold = 2,
          .requests = {running(1), running(2), running(5), fresh(4)},
          .padding_tokens = 2,
          .cuts = {5}};
}

template <class Edit>
std::string broken_by(Edit edit) {
  SplitPlan plan = vllm_plan(ordinary());
  edit(plan);
  EXPECT_FALSE(matches_vllm(ordinary(), plan));
  return broken_rule(ordinary(), plan);
}

TEST(SplitModel, OrderIsAPermutation) {
  const std::string rule = "order is a permutation";
  EXPECT_EQ(broken_by([](SplitPlan& p) { p.order.pop_back(); }), rule);
  EXPECT_EQ(broken_by([](SplitPlan& p) { p.order[3] = 4; }), rule);
  EXPECT_EQ(broken_by([](SplitPlan& p) { p.order[3] = -1; }), rule);
  EXPECT_EQ(broken_by([](SplitPlan& p) { p.order[3] = 2; }), rule);
  EXPECT_EQ(broken_rule(ordinary(), {1, 0, 2, 3}, 2), "order is kept unless asked");
}

TEST(SplitModel, EveryRealTokenIsInOnePart) {
  const std::string rule = "every real token is in exactly one part";
  EXPECT_EQ(broken_by([](SplitPlan& p) { p.prefills = {1, 5}; }), rule);
  EXPECT_EQ(broken_by([](SplitPlan& p) { p.prefills.requests = 3; }), rule);
  EXPECT_EQ(broken_by([](SplitPlan& p) { p.prefills.tokens = 8; }), rule);
  EXPECT_EQ(broken_by([](SplitPlan& p) { p.prefills.tokens = 12; }), rule);
  EXPECT_EQ(broken_by([](SplitPlan& p) { ++p.decodes.tokens, --p.prefills.tokens; }), rule);
  EXPECT_EQ(broken_by([](SplitPlan& p) { p.prefills.tokens = 9; }), "none");
}

TEST(SplitModel, DecodesObeyTheThresholdAndTheModes) {
  Case c{.threshold = 2, .requests = {running(2), mid_prompt(2), running(1), running(3)}};
  EXPECT_EQ(broken_rule(c, {0, 1, 2, 3}, 3), "none");
  EXPECT_EQ(judge_split(c, plan_with(c, {0, 1, 2, 3}, 4)),
            "decodes are within the threshold: request 3 in slot 3, with q_len 3, is past 2");
  c.uniform = true;
  EXPECT_EQ(broken_rule(c, {0, 1, 2, 3}, 3), "uniform decodes are equally long");
  EXPECT_EQ(broken_rule(c, {0, 1, 2, 3}, 2), "none");
  c.short_extends_as_decodes = false;
  EXPECT_EQ(broken_rule(c, {0, 1, 2, 3}, 2), "short extends are prefills");
  EXPECT_EQ(broken_rule(c, {0, 1, 2, 3}, 1), "none");
}

TEST(SplitModel, DecodesAreAsManyAsAllowed) {
  const std::string rule = "decodes are as many as allowed";
  Case c{.threshold = 2, .requests = {running(2), running(2), kPadding, running(2)}};
  for (const int decodes : {0, 1, 2, 3}) EXPECT_EQ(broken_rule(c, {0, 1, 2, 3}, decodes), rule);
  c.uniform = true;
  for (const int decodes : {0, 1}) EXPECT_EQ(broken_rule(c, {0, 1, 2, 3}, decodes), rule);
  for (const int decodes : {2, 3, 4}) EXPECT_EQ(broken_rule(c, {0, 1, 2, 3}, decodes), "none");
}

TEST(SplitModel, ReorderingCannotHideDecodes) {
  const std::string rule = "reordering puts decodes first";
  Case c{.threshold = 2, .reorder = true, .requests = {running(5), running(2), kPadding, fresh(2)}};
  for (const bool uniform : {false, true}) {
    c.uniform = uniform;
    EXPECT_EQ(broken_rule(c, {0, 1, 2, 3}, 0), rule);
    EXPECT_EQ(broken_rule(c, {3, 0, 1, 2}, 1), rule);
    EXPECT_EQ(broken_rule(c, {1, 0, 2, 3}, 1), "none");
  }
  EXPECT_EQ(broken_rule(c, {2, 1, 3, 0}, 1), rule);
}

TEST(SplitModel, SortingByLengthLosesSpeculativeDecodes) {
  const Case c{3, true, true, true, {running(2), running(2), running(1), running(3)}};
  EXPECT_EQ(broken_rule(c, {2, 0, 1, 3}, 1), "reordering loses no decodes");
  EXPECT_EQ(broken_rule(c, {0, 2, 1, 3}, 1), "reordering loses no decodes");
  EXPECT_EQ(broken_rule(c, {3, 0, 1, 2}, 1), "none");
}

TEST(SplitModel, ThreeWays) {
  const auto broken = [](ThreeWay parts) { return broken_by([&](SplitPlan& p) { p.three_way = parts; }); };
  EXPECT_EQ(broken({{2, 3}, {1, 4}, {1, 5}}), "every real token is in exactly one part");
  EXPECT_EQ(broken({{3, 8}, {0, 0}, {1, 4}}), "three-way decodes are within the threshold");
  EXPECT_EQ(broken({{1, 1}, {2, 7}, {1, 4}}), "three-way decodes are as many as allowed");
  EXPECT_EQ(broken({{2, 3}, {0, 0}, {2, 9}}), "three-way prefills have no context");
  EXPECT_EQ(broken({{2, 3}, {2, 9}, {0, 0}}), "three-way prefills are as many as allowed");

  Case c{.requests = {fresh(4), running(5)}};
  const SplitPlan plan = vllm_plan(c);
  EXPECT_EQ(broken_rule(c, plan), "none");
  c.reorder = true;
  EXPECT_EQ(broken_rule(c, plan), "three-way prefills have no context");
  SplitPlan all_extends = plan;
  all_extends.three_way = ThreeWay{.extends = {2, 9}};
  EXPECT_EQ(broken_rule(c, all_extends), "three-way prefills are as many as allowed");
}

TEST(SplitModel, MicroBatches) {
  using Pieces = std::vector<SplitPiece>;
  const auto broken = [](const Pieces& first_ends, const Pieces& second) {
    Pieces first = {{0, 1, 11}, {1, 2, 12}};
    for (const SplitPiece& piece : first_ends) first.push_back(piece);
    SplitPlan plan = vllm_plan(ordinary());
    plan.micro_batches = {first, second};
    return broken_rule(ordinary(), plan);
  };
  const std::string once = "every real token is in exactly one micro-batch";
  EXPECT_EQ(broken({{2, 2, 12}, {3, 0, 77}}, {{2, 3, 15}, {3, 4, 4}}), "none");
  EXPECT_EQ(broken({{2, 2, 15}}, {{2, 3, 15}, {3, 4, 4}}), "positions are kept");
  EXPECT_EQ(broken({{2, 2, 12}}, {{2, 3, 13}, {3, 4, 4}}), "positions are kept");
  EXPECT_EQ(broken({{2, 2, 12}}, {{2, 5, 15}, {3, 4, 4}}), once);
  EXPECT_EQ(broken({{2, 2, 12}}, {{3, 4, 4}}), once);
  EXPECT_EQ(broken({{2, 2, 12}}, {{2, 3, 15}, {3, 4, 4}, {4, 2, 2}}), once);
  EXPECT_EQ(broken({{2, 2, 12}}, {{2, 3, 15}}), "micro-batches end at the cuts");
  EXPECT_EQ(broken({{2, 3, 13}}, {{2, 2, 15}, {3, 4, 4}}), "micro-batches end at the cuts");
  EXPECT_EQ(broken_by([](SplitPlan& p) { p.micro_batches->pop_back(); }), "micro-batches end at the cuts");
}

/// Brings every possible decode to the front, and in uniform mode those of the length with the most tokens.
SplitPlan greedy_plan(const Case& c) {
  std::vector<int> best;
  for (int q_len = 1; q_len <= c.threshold; ++q_len) {
    std::vector<int> chosen;
    for (int i = static_cast<int>(c.requests.size()) - 1; i >= 0; --i) {
      const SplitRequest& r = c.requests[i];
      const bool fits = c.uniform ? r.scheduled == q_len : r.scheduled <= c.threshold;
      if (fits && (c.short_extends_as_decodes || r.computed >= r.prompt)) chosen.push_back(i);
    }
    if (plan_with(c, chosen, 0).prefills.tokens > plan_with(c, best, 0).prefills.tokens) best = chosen;
  }
  std::vector<int> order = best;
  for (int i = 0; i < std::ssize(c.requests); ++i) {
    if (std::ranges::count(best, i) == 0) order.push_back(i);
  }
  return plan_with(c, order, static_cast<int>(best.size()));
}

Case random_case(std::minstd_rand& random) {
  Case c{3, random() % 2 == 0, random() % 2 == 0, true};
  for (int left = static_cast<int>(random() % 6); left > 0; --left) {
    const int q_len = static_cast<int>(random() % 5);
    const SplitRequest kinds[] = {running(q_len), running(q_len), mid_prompt(q_len), fresh(q_len)};
    c.requests.push_back(q_len == 0 ? kPadding : kinds[random() % 4]);
  }
  return c;
}

TEST(SplitModel, PassesARightPlannerUnlikeVllm) {
  std::minstd_rand random(1);
  int unlike = 0;
  for (int i = 0; i < 5000; ++i) {
    const Case c = random_case(random);
    const SplitPlan plan = greedy_plan(c);
    ASSERT_EQ(judge_split(c, plan), std::nullopt) << describe(c).front();
    unlike += !matches_vllm(c, plan);
  }
  EXPECT_GT(unlike, 1000);
}

TEST(SplitModel, FailsAllPrefillsInEveryOrder) {
  std::minstd_rand random(2);
  for (int i = 0; i < 100; ++i) {
    Case c = random_case(random);
    c.requests.push_back(running(1 + i % 3));
    std::vector<int> order(c.requests.size());
    std::iota(order.begin(), order.end(), 0);
    do {
      ASSERT_TRUE(judge_split(c, plan_with(c, order, 0))) << describe(c).front();
    } while (std::ranges::next_permutation(order).found);
  }
}

TEST(SplitModel, FailsAWildValueAnywhere) {
  SplitPlan plan = vllm_plan(ordinary());
  std::vector<int*> numbers;
  numbers.reserve(plan.order.size());
  for (int& request : plan.order) numbers.push_back(&request);
  for (SplitPart* part : {&plan.decodes, &plan.prefills, &plan.three_way->decodes, &plan.three_way->extends,
                          &plan.three_way->prefills})
    numbers.insert(numbers.end(), {&part->requests, &part->tokens});
  for (auto& pieces : *plan.micro_batches) {
    for (SplitPiece& piece : pieces)
      numbers.insert(numbers.end(), {&piece.request, &piece.q_len, &piece.kv_len});
  }
  for (int* number : numbers) {
    const int right = *number;
    for (const int wild : {INT_MIN, -1, 99, INT_MAX}) {
      *number = wild;
      EXPECT_TRUE(judge_split(ordinary(), plan));
    }
    *number = right;
  }
  EXPECT_EQ(judge_split(ordinary(), plan), std::nullopt);
}

}  // namespace
}  // namespace attnfuzz::planner
