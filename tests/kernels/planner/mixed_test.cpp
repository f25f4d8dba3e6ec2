// The mixed-batch entry point on each back end, judged by the oracle.
#include "attnfuzz/kernels/mixed.hpp"

#include "tests/kernels/batch.hpp"
#include "tests/kernels/on_each_back_end.hpp"

// The header declares only the build that this file is compiled for.
namespace attnfuzz::kernels::on_cuda {
Status mixed(const Arguments& arguments, const MixedPlan& plan);
}

namespace attnfuzz::kernels::testing {
namespace {

class Mixed : public OnEachBackEnd {
 protected:
  static Status run(const Arguments& arguments, const MixedPlan& plan) {
#ifdef ATTNFUZZ_TEST_CUDA
    if (!on_cpu()) return on_cuda::mixed(arguments, plan);
#endif
    return mixed(arguments, plan);
  }

  static MixedPlan plan_for(const std::vector<Lengths>& requests, const MixedOptions& options) {
    std::vector<std::int32_t> starts = {0};
    std::vector<std::int32_t> kv_lens;
    for (const auto [q_len, kv_len] : requests) {
      starts.push_back(starts.back() + q_len);
      kv_lens.push_back(kv_len);
    }
    return plan_mixed(starts, kv_lens, options).value;
  }

  static Scenario unordered() {
    return {
        .requests =
            {{0, 3}, {9, 40}, {1, 150}, {0, 0}, {2, 70}, {20, 7}, {0, 9}, {3, 33}, {1, 0}, {5, 0}, {2, 90}},
        .heads = {4, 2, 16, 16},
        .options = {.causal = true},
        .alibi = true};
  }

  /// For each request with rows and keys, the kernel whose bits it has: 'd' or 'p'.
  static std::string kernels_used(const MixedOptions& options) {
    Scenario scenario = unordered();
    scenario.num_splits = 3;
    Batch by_decode(back_end(), scenario), by_prefill(back_end(), scenario), batch(back_end(), scenario);
    // On Hopper, `decode` chooses its kernel by the longest request, which differs between a run and the
    // batch.
    for (Batch* one : {&by_decode, &by_prefill, &batch}) one->arguments.portable = true;
    EXPECT_TRUE(back_end().decode(by_decode.arguments).ok() && back_end().prefill(by_prefill.arguments).ok());
    EXPECT_EQ(run(batch.arguments, plan_for(scenario.requests, options)).reason, "");
    std::string used;
    for (int i = 0; i < batch.arguments.batch; ++i) {
      if (scenario.requests[i].q == 0 || scenario.requests[i].kv == 0) continue;
      if (batch.bits_of(i) == by_decode.bits_of(i)) used += 'd';
      if (batch.bits_of(i) == by_prefill.bits_of(i)) used += 'p';
    }
    return used;
  }
};
INSTANTIATE_TEST_SUITE_P(, Mixed, ::testing::Values("cpu", "cuda"), Mixed::name);

TEST_P(Mixed, IsRightInAnyOrder) {
  for (const int page_size : {0, 5}) {
    for (const int runs : {1, 4}) {
      Scenario scenario = unordered();
      scenario.page_size = page_size;
      scenario.spare_tokens = runs - 1;
      const Batch batch(back_end(), scenario);
      EXPECT_EQ(mixed_workspace_size(batch.arguments), batch.arguments.workspace_bytes);
      ASSERT_EQ(run(batch.arguments, plan_for(scenario.requests, {2, runs})).reason, "");
      EXPECT_TRUE(batch.is_right()) << page_size << ", " << runs;
    }
  }
}

TEST_P(Mixed, TakesBatchesOfOneKindOrNone) {
  for (const std::vector<Lengths>& requests :
       {std::vector<Lengths>{}, {{0, 4}}, {{1, 70}, {1, 1}}, {{4, 4}}}) {
    const Batch batch(back_end(), {.requests = requests, .heads = {2, 1, 16, 16}});
    ASSERT_EQ(run(batch.arguments, plan_for(requests, {})).reason, "");
    EXPECT_TRUE(batch.is_right());
  }
}

TEST_P(Mixed, TakesHeadsThatAreTooLargeForPrefill) {
  const std::vector<Lengths> requests{{1, 70}, {20, 40}, {2, 9}};
  for (const int v_size : {128, 264}) {
    const Batch batch(back_end(),
                      {.requests = requests, .heads = {2, 1, 264, v_size}, .options = {.causal = true}});
    ASSERT_EQ(run(batch.arguments, plan_for(requests, {.threshold = 2})).reason, "");
    EXPECT_TRUE(batch.is_right()) << v_size;
  }
}

TEST_P(Mixed, SendsDecodesToTheDecodeKernel) {
  EXPECT_EQ(kernels_used({.threshold = 2}), "pddppd");
  EXPECT_EQ(kernels_used({.threshold = 2, .max_decode_runs = 1}), "pddppp");
}

TEST_P(Mixed, AGraphTakesOtherLengthsIfPlannedSo) {
  const Scenario scenario = unordered();
  std::vector<Lengths> at_capture(scenario.requests.size(), {1, 1});
  at_capture[2] = at_capture[4] = {2, 2};
  const MixedPlan plan = plan_for(at_capture, {.lengths_may_change = true});
  const Batch batch(back_end(), scenario);
  back_end().capture([&](void* stream) {
    Arguments arguments = batch.arguments;
    arguments.stream = stream;
    EXPECT_EQ(run(arguments, plan).reason, "");
  })();
  EXPECT_TRUE(batch.is_right());
}

TEST_P(Mixed, RefusesBeforeItLaunches) {
  const Scenario scenario = unordered();
  const Batch batch(back_end(), scenario);
  const auto untouched = batch.bits_of(1);
  const auto reason = [&](auto edit, int runs = 4) {
    Arguments arguments = batch.arguments;
    MixedPlan plan = plan_for(scenario.requests, {2, runs});
    edit(arguments, plan);
    return run(arguments, plan).reason;
  };
  EXPECT_EQ(reason([](Arguments& a, MixedPlan&) { --a.batch; }), "plan is for another batch size");
  EXPECT_EQ(reason([](Arguments&, MixedPlan& p) { ++p.runs[1].requests.begin; }),
            "plan has runs out of order");
  EXPECT_TRUE(
      reason([](Arguments& a, MixedPlan&) { --a.max_seqlen_k; }).starts_with("plan has lengths past"));
  EXPECT_TRUE(reason([](Arguments& a, MixedPlan&) { a.workspace_bytes = 0; }).starts_with("workspace_bytes"));
  EXPECT_TRUE(reason([](Arguments& a, MixedPlan&) { a.dtype = kernels::Dtype::fp32; }).starts_with("dtype"));
  EXPECT_TRUE(
      reason([](Arguments& a, MixedPlan&) { a.batch_invariant = true; }, 1).starts_with("batch_invariant"));
  EXPECT_EQ(batch.bits_of(1), untouched);
}

}  // namespace
}  // namespace attnfuzz::kernels::testing
