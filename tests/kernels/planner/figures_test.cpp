// The planner, the model and the model of vLLM, against the figures in vllm_figures.json.
#include <gtest/gtest.h>

#include "oracle/planner/rules.hpp"
#include "support/field.hpp"
#include "support/text_file.hpp"
#include "tests/kernels/planner/planned.hpp"

namespace attnfuzz::kernels::testing {
namespace {

Field figures(const char* key) {
  static const auto document =
      parse_json(read_file(ATTNFUZZ_SOURCE_DIR "/tests/kernels/planner/vllm_figures.json"));
  return Field(*document, "").at(key);
}

template <class Check>
void for_each_of(const Field& list, std::size_t count, Check check) {
  ASSERT_EQ(list.size(), count);
  for (std::size_t i = 0; i < count; ++i) {
    SCOPED_TRACE(list.at(i).path());
    check(list.at(i));
  }
}

Numbers numbers(const Field& figure, const char* key) { return figure.at(key).as<Numbers>(); }

Range range(const Field& figure, const char* key) {
  return {numbers(figure, key)[0], numbers(figure, key)[1]};
}

Numbers counts_of(const SplitPlan& plan) {
  return {plan.decodes.requests, plan.prefills.requests, plan.decodes.tokens, plan.prefills.tokens};
}

planner::Case split_case(const Field& figure) {
  planner::Case c{figure.at("threshold").as<int>(), figure.at("uniform").as<bool>()};
  for (const int q_len : numbers(figure, "query_lens")) c.requests.push_back({q_len, 10, 10});
  c.padding_tokens = figure.at("num_tokens").as<int>() - static_cast<int>(c.real_tokens());
  return c;
}

void expect_split(const planner::Case& c, const Numbers& counts) {
  EXPECT_EQ(counts_of(planned(c)), counts);
  EXPECT_EQ(counts_of(vllm_plan(c)), counts);
  EXPECT_EQ(judge_split(c, planned(c)), std::nullopt);
}

TEST(Figures, Splits) {
  for_each_of(figures("split"), 10,
              [](const Field& figure) { expect_split(split_case(figure), numbers(figure, "expected")); });
}

TEST(Figures, DerivedSplitsAndTheirEarlierForm) {
  for_each_of(figures("derived"), 5, [](const Field& figure) {
    const planner::Case c = split_case(figure);
    expect_split(c, numbers(figure, "head"));
    const Numbers earlier = numbers(figure, "pr_25196");
    const SplitPlan plan{planned(c).order, {earlier[0], earlier[2]}, {earlier[1], earlier[3]}};
    EXPECT_EQ(judge_split(c, plan), std::nullopt);
    EXPECT_EQ(matches_vllm(c, plan), earlier == numbers(figure, "head"));
  });
}

TEST(Figures, Reorders) {
  for_each_of(figures("reorder"), 16, [](const Field& figure) {
    const Numbers scheduled = numbers(figure, "scheduled");
    const Numbers computed = numbers(figure, "computed");
    const Numbers prompt = numbers(figure, "prompt");
    planner::Case c{.threshold = figure.at("threshold").as<int>(), .reorder = true};
    for (std::size_t i = 0; i < scheduled.size(); ++i)
      c.requests.push_back({scheduled[i], computed[i], prompt[i]});
    const BatchPlan plan = plan_batch({scheduled, computed, prompt}, {c.threshold}, true).value;
    EXPECT_EQ(plan.order, numbers(figure, "order"));
    EXPECT_EQ(plan.moved, figure.at("modified").as<bool>());
    EXPECT_EQ(vllm_plan(c).order, plan.order);
    EXPECT_EQ(judge_split(c, planned(c)), std::nullopt);
  });
}

TEST(Figures, SlicesOfRequests) {
  const Field slices = figures("slice_query_start_loc");
  for_each_of(slices.at("cases"), 6, [&](const Field& figure) {
    EXPECT_EQ(slice_requests(numbers(slices, "input"), range(figure, "requests")).value,
              numbers(figure, "expected"));
  });
}

TEST(Figures, MicroBatches) {
  for_each_of(figures("ubatch"), 5, [](const Field& figure) {
    const Field slices = figure.at("slices");
    for (std::size_t i = 0; i < slices.size(); ++i) {
      const Field slice = slices.at(i);
      const MicroBatch batch =
          slice_tokens(numbers(figure, "query_lens"), numbers(figure, "seq_lens"), range(slice, "tokens"))
              .value;
      EXPECT_EQ(batch.requests, range(slice, "requests"));
      EXPECT_EQ(batch.q_lens, numbers(slice, "query_lens"));
      EXPECT_EQ(batch.kv_lens, numbers(slice, "seq_lens"));
    }
  });
}

TEST(Figures, PaddingIsNeverInItsPrompt) {
  const Field figure = figures("is_prefilling_padded");
  const Numbers computed = numbers(figure, "computed");
  const Numbers prompt = numbers(figure, "prompt");
  Numbers scheduled(figure.at("real_requests").as<int>(), 1);
  scheduled.resize(computed.size());
  Numbers in_prompt(computed.size());
  for (std::size_t i = 0; i < computed.size(); ++i)
    in_prompt[i] = Schedule{scheduled, computed, prompt}.in_prompt(i);
  EXPECT_EQ(in_prompt, numbers(figure, "expected"));
}

}  // namespace
}  // namespace attnfuzz::kernels::testing
