// The search for the cause of a wrong result of the delta rule, on models with planted faults.
#include <gmock/gmock.h>

#include "harness/operations.hpp"
#include "oracle/delta/judge.hpp"
#include "tests/oracle/delta/planted.hpp"

namespace attnfuzz::oracle::linear {
namespace {

std::vector<std::string> names_in(const std::vector<Cause>& causes) {
  std::vector<std::string> all(causes.size());
  std::ranges::transform(causes, all.begin(), [](const Cause& cause) { return cause.departures.at(0).name; });
  return all;
}

Explanation explain_model(const delta::Call& call, const KernelModel& kernel,
                          const delta::Rounding& rounding) {
  const delta::LogicalCall logical = modelled(call, kernel);
  return explain(std::array{logical.problem(rounding)});
}

delta::Call call_with_options() {
  return call_with({.heads = {1, 1, 8, 8},
                    .rule = {.channel_gate = true,
                             .gate = delta::Gate::softplus,
                             .l2norm = true,
                             .beta_sigmoid = true,
                             .scale = 0.75F}},
                   {}, {7, 5});
}

TEST(DeltaCauses, NameTheMistakeThatWasMadeAndNoOther) {
  const auto misread = [](const ProblemEdit& edit) { return KernelModel{.misread = edit}; };
  const std::vector<std::pair<const char*, KernelModel>> mistakes{
      {"gate_late", {0, late(&DeltaToken::g, faulty::FloatRow(8))}},
      {"beta_late", {16, late(&DeltaToken::beta, 0.0F)}},
      {"gate_ignored", {0, in_each_token([](DeltaToken& token) { token.g.assign(8, 0); })}},
      {"first_channel_gate", {16, in_each_token([](DeltaToken& token) { token.g.assign(8, +token.g[0]); })}},
      {"beta_ignored", {0, in_each_token([](DeltaToken& token) { token.beta = 1; })}},
      {"beta_doubling", {0, in_each_token([](DeltaToken& token) { token.beta *= 2; })}},
      {"no_scale", {16, [](DeltaHead& head) { head.scale = 1; }}},
      {"write_lost", {0, write_lost(3)}},
      {"scale_ignored", misread([](Problem& problem) { problem.rule.scale.reset(); })},
      {"dt_bias_ignored", misread([](Problem& problem) { problem.dt_bias = {}; })},
      {"a_log_ignored", misread([](Problem& problem) { problem.a_log = {}; })},
      {"stored_transposed", misread([](Problem& problem) { problem.v_first = true; })},
      {"initial_state_ignored", misread([](Problem& problem) {
         for (Sequence& sequence : problem.sequences) sequence.initial = {};
       })},
      {"first_state_for_all",
       misread([](Problem& problem) { problem.sequences[1].initial = problem.sequences[0].initial; })}};
  for (const auto& [name, kernel] : mistakes) {
    EXPECT_THAT(names_in(explain_model(call_with_options(), kernel, kernel.rounding()).causes),
                ::testing::ElementsAre(name));
  }
}

TEST(DeltaCauses, GiveTheFormAndTheSizeOfAWrongEpsilon) {
  for (const auto& [norm, text] : std::vector<std::pair<Norm, const char*>>{
           {dividing_by([](float sum) { return std::sqrt(sum + 1e-2F); }), "about sqrt(sum + 0.01),"},
           {dividing_by([](float sum) { return std::sqrt(sum + 2e-5F); }), "about sqrt(sum + 2e-05),"},
           {dividing_by([](float sum) { return std::sqrt(sum) + 1e-3F; }), "about sqrt(sum) + 0.001,"},
           {dividing_by([](float sum) { return std::max(std::sqrt(sum), 1e-2F); }),
            "about max(sqrt(sum), 0.01),"}}) {
    for (const int chunk_size : {0, 16}) {
      const KernelModel kernel{.chunk_size = chunk_size, .norm = norm};
      const Explanation explanation =
          explain_model(call_with_short_rows(Dtype::bf16), kernel, kernel.rounding());
      ASSERT_THAT(names_in(explanation.causes), ::testing::ElementsAre("norm_epsilon")) << text;
      EXPECT_THAT(explanation.causes[0].text, ::testing::HasSubstr(text));
    }
  }
}

TEST(DeltaCauses, NameTheTypeInWhichAStateIsCarried) {
  for (const auto& [dtype, carry] :
       {std::pair{Dtype::bf16, Dtype::bf16}, {Dtype::fp16, Dtype::bf16}, {Dtype::fp32, Dtype::fp16}}) {
    const KernelModel kernel{.carry = carry};
    const Explanation explanation =
        explain_model(call_with({.dtype = dtype, .heads = {1, 1, 8, 8}}, {.decay = 0.01F}, {40}), kernel,
                      kernel.rounding());
    ASSERT_THAT(names_in(explanation.causes), ::testing::ElementsAre("state_in_16_bits"));
    EXPECT_THAT(explanation.causes[0].text, ::testing::HasSubstr(name_of(carry)));
  }
}

TEST(DeltaCauses, DoNotBlameANarrowStateForALargerMistake) {
  const KernelModel kernel{.edit = in_each_token([](DeltaToken& token) { token.v[0] *= 1.5F; }),
                           .carry = Dtype::bf16};
  const Explanation explanation = explain_model(call_with_options(), kernel, kernel.rounding());
  EXPECT_TRUE(!explanation.where.empty() && explanation.causes.empty() &&
              explanation.consistent_with.empty());
}

TEST(DeltaCauses, NameZerosInTheStateOfAnEmptySequence) {
  const HeadEdit clear = [](DeltaHead& head) {
    if (head.tokens.empty()) head.state.assign(8, faulty::FloatRow(8));
  };
  EXPECT_THAT(names_in(explain_model(call_with({.heads = {1, 1, 8, 8}}, {}, {2, 0}), {16, clear}, {}).causes),
              ::testing::ElementsAre("empty_state_zeroed"));
}

TEST(DeltaCauses, FindAStartThatIsNotZerosButInventNone) {
  delta::Call call = call_with({.heads = {1, 1, 8, 8}}, {}, {20});
  call.initial_state = false;
  const HeadEdit dirty = [](DeltaHead& head) { head.state.assign(8, {1, -1, 2, 0, 1, 1, -2, 1}); };
  for (const int chunk_size : {0, 16}) {
    const KernelModel kernel{chunk_size, dirty};
    EXPECT_THAT(names_in(explain_model(call, kernel, kernel.rounding()).causes),
                ::testing::ElementsAre("unknown_start"));
  }
  const Explanation other = explain_model(
      call, {0, in_each_token([](DeltaToken& token) { std::swap(token.v[0], token.v[1]); })}, {});
  EXPECT_TRUE(!other.where.empty() && other.causes.empty() && !other.nearest);
}

TEST(DeltaCauses, SuggestANarrowNormOnlyIfItGivesTheVeryErrors) {
  const auto hints_for = [](const KernelModel& kernel) {
    const delta::Call call = call_with({.heads = {1, 1, 8, 8}, .rule = {.l2norm = true}}, {}, {7});
    const Explanation explanation = explain_model(call, kernel, kernel.rounding());
    EXPECT_FALSE(explanation.where.empty());
    return names_in(explanation.consistent_with);
  };
  EXPECT_THAT(hints_for({.norm = norm_in(Dtype::bf16)}), ::testing::ElementsAre("narrow_norm"));
  // The bound for a narrow norm would pass both of these.
  for (const KernelModel& kernel :
       {KernelModel{0, in_each_token([](DeltaToken& token) { token.beta *= 1.002F; })},
        KernelModel{0, in_each_token([](DeltaToken& token) {
                      for (float& gate : token.g) gate = round_to(Dtype::bf16, gate);
                    })}})
    EXPECT_THAT(hints_for(kernel), ::testing::Not(::testing::Contains("narrow_norm")));
}

TEST(DeltaCauses, AreSoughtInTheHeadThatFailedEvenIfTheSampleLacksIt) {
  int head = 0;
  const HeadEdit spoil_one = [&](DeltaHead& own) { own.scale *= head++ == 6 ? 2 : 1; };
  delta::LogicalCall logical = modelled(call_with({.heads = {1, 1024, 1, 1}}, {}, {130}), {0, spoil_one});
  delta::Contract contract;
  contract.rounding = KernelModel{}.rounding();
  const auto where = [&] { return explain_calls(contract, {{Purpose::failing, logical}}, 1).where; };
  ASSERT_TRUE(where().empty());
  logical.mismatch = judge(logical.problem(contract.rounding), {.confirms = false}).mismatch;
  EXPECT_THAT(where().at(0), ::testing::HasSubstr("head 6: the output is first wrong at token 0"));
}

TEST(DeltaCauses, AreNotInventedForAnUnknownMistake) {
  const KernelModel kernel{0, in_each_token([](DeltaToken& token) { std::swap(token.v[0], token.v[1]); })};
  const Explanation explanation = explain_model(call_with_options(), kernel, kernel.rounding());
  EXPECT_TRUE(explanation.causes.empty() && explanation.consistent_with.empty());
  EXPECT_EQ(explanation.where.at(0),
            "sequences 0, 1, head 0: the output is first wrong at token 0, and the state is wrong too");
}

TEST(DeltaCauses, PointOutAChunkedKernelThatIsDeclaredRecurrent) {
  const Explanation explanation =
      explain_model(call_with({.heads = {1, 1, 8, 8}}, {}, {7}), {16}, KernelModel{}.rounding());
  EXPECT_TRUE(explanation.causes.empty());
  EXPECT_THAT(names_in(explanation.consistent_with), ::testing::ElementsAre("chunked"));
}

}  // namespace
}  // namespace attnfuzz::oracle::linear
