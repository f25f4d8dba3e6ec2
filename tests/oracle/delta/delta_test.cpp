// The delta rule's oracle, against values worked out by hand, multiprecision and models of kernels.
#include <gmock/gmock.h>

#include <numeric>

#include "harness/operations.hpp"
#include "oracle/delta/head.hpp"
#include "oracle/delta/judge.hpp"
#include "problem/case.hpp"
#include "properties/choices.hpp"
#include "tests/oracle/delta/modelled_call.hpp"

namespace attnfuzz::oracle::linear {
namespace {

using delta::Gate;
using faulty::DeltaHead;
using faulty::DeltaToken;

/// Two tokens of one head of size 2, which start from the state {{4, 8}, {-4, 12}}.
struct TwoTokens {
  std::vector<float> q{1, 1, 1, -2};
  std::vector<float> k{1, 0, 1, 1};
  std::vector<float> v{6, 2, 1, 3};
  std::vector<float> g{-1, -1, 0, 0};
  std::vector<float> beta{0.5F, 0.25F};
  std::vector<float> state{4, 8, -4, 12};
  delta::Rule rule{.scale = 0.5F};

  /// Both oracles must give the two rows of the output, and then the two of the final state.
  void expect(const std::vector<double>& wanted) const {
    const auto view = [](const std::vector<float>& values, int per_token, int per_head = 0) {
      return TensorView{reinterpret_cast<const std::byte*>(values.data()), Dtype::fp32, per_token, per_head};
    };
    const Problem problem{{1, 1, 2, 2}, rule,       {},         view(q, 2),
                          view(k, 2),   view(v, 2), view(g, 2), view(beta, 1)};
    const Sequence sequence{.length = 2, .initial = view(state, 0, 2), .snapshots = {{.after = 2}}};
    for (const Results& results :
         {follow(read_head(problem, sequence, 0)), follow_exactly(problem, sequence, 0, 0, 2)}) {
      std::vector all(results.out.all().begin(), results.out.all().end());
      std::ranges::copy(results.states.at(0).all(), std::back_inserter(all));
      EXPECT_THAT(all, ::testing::Pointwise(::testing::DoubleNear(1e-5), wanted));
    }
  }
};

TEST(DeltaOracle, GivesWhatCanBeWorkedOutByHand) {
  // The first token halves the state, retrieves {2, 4} and adds {2, -1} to row 0. The second keeps the state,
  // retrieves {2, 9} and adds {-0.25, -1.5} to both rows.
  const std::vector<double> halved{1, 4.5, 4.125, -3.75, 3.75, 1.5, -2.25, 4.5};
  const float half = std::log(0.5F);
  TwoTokens{.g = {half, half, 0, 0}}.expect(halved);
  // The activations give the same gates and betas from other numbers.
  TwoTokens{.g = {0, 0, -90, -90},
            .beta = {0, std::log(1.0F / 3)},
            .rule = {.gate = Gate::softplus, .beta_sigmoid = true, .scale = 0.5F}}
      .expect(halved);
  TwoTokens{.g = {0, 0, -90, -90},
            .beta = {std::log(1.0F / 3), std::log(1.0F / 7)},
            .rule = {.gate = Gate::bounded,
                     .lower_bound = 2 * half,
                     .beta_sigmoid = true,
                     .negative_eigenvalues = true,
                     .scale = 0.5F}}
      .expect(halved);
  // With a gate for each channel, row 1 is quartered. The second token then retrieves {3, 6}.
  TwoTokens{.g = {half, 2 * half, 0, 0}, .rule = {.channel_gate = true, .scale = 0.5F}}.expect(
      {1.5, 3, 3.25, -1.125, 3.5, 2.25, -1.5, 2.25});
  // Normalised, both queries are {0.6, 0.8}, and the keys are {1, 0} and {0, -1}.
  TwoTokens{.q = {3, 4, 6, 8}, .k = {5, 0, 0, -7}, .g = {0, 0, 0, 0}, .rule = {.l2norm = true, .scale = 1}}
      .expect({-0.2, 12.6, 0.4, 9.6, 5, 5, -3.25, 8.25});
}

/// Draws small calls with every option and every kind of values.
class AnyDeltaCall final : public Choices {
 public:
  std::uint64_t below(std::uint64_t bound) override { return mix_bits(state_ += kGoldenStep) % bound; }

  delta::Call next(std::initializer_list<Dtype> dtypes, int size, int longest) {
    // The members of a braced list are evaluated in order.
    const delta::Model layer{.dtype = pick(dtypes),
                             .heads = {1, between(1, 2), size, pick({size / 2, size})},
                             .rule = {.channel_gate = one_in(2),
                                      .gate = pick(every<Gate>()),
                                      .l2norm = one_in(2),
                                      .beta_sigmoid = one_in(2),
                                      .negative_eigenvalues = one_in(3)},
                             .narrow_gate = one_in(3),
                             .wide_beta = one_in(3),
                             .narrow_state = one_in(4),
                             .v_first = one_in(2)};
    const delta::Values values{.seed = static_cast<std::uint32_t>(below(1000)),
                               .keys = pick(every<delta::Keys>()),
                               .likeness = pick({0.0F, 0.0F, 0.5F, 0.9F}),
                               .decay = pick({0.0F, 0.03F, 0.25F, 1.0F, 8.0F}),
                               .gates = pick(every<delta::Gates>()),
                               .betas = pick(every<delta::Betas>()),
                               .gain = pick({0x1p-6F, 1.0F, 1.0F, 64.0F}),
                               .zero_rows = one_in(4)};
    delta::Call call = call_with(layer, values, {between(1, longest), between(0, 2)});
    call.sequences.front().is_new = one_in(3);
    return call;
  }

 private:
  std::uint64_t state_ = 1;
};

std::string text_of(const delta::Call& call) { return case_text(delta::Case{{call}}); }

TEST(DeltaOracle, AgreesWithMultiprecision) {
  AnyDeltaCall any;
  for (int i = 0; i < 24; ++i) {
    const delta::Call call = any.next({Dtype::fp16, Dtype::bf16, Dtype::fp32}, 4, 8);
    const delta::LogicalCall logical = delta::StateStore().inputs_of(call);
    const Problem problem = logical.problem({});
    const int head = problem.heads.v - 1;
    const auto is_close = [&](const Matrix& a, const Matrix& b) {
      return std::ranges::equal(
          a.all(), b.all(), [&](double x, double y) { return std::abs(x - y) <= 1e-13 * call.values.gain; });
    };
    for (const Sequence& sequence : problem.sequences) {
      const Results fast = follow(read_head(problem, sequence, head));
      const Results exact = follow_exactly(problem, sequence, head, 0, problem.heads.v_size);
      EXPECT_TRUE(is_close(fast.out, exact.out) && is_close(fast.states.at(0), exact.states.at(0)))
          << text_of(call);
    }
  }
}

Judgement judge_model(const delta::Call& call, const KernelModel& kernel) {
  return judge(modelled(call, kernel).problem(kernel.rounding()), {.confirms = false});
}

/// ATTNFUZZ_TRIALS replaces the number of calls.
void expect_model_passes(int chunk_size, std::initializer_list<Dtype> dtypes, int usual_calls) {
  const char* trials = std::getenv("ATTNFUZZ_TRIALS");
  AnyDeltaCall any;
  Tally tally;
  for (int left = trials != nullptr ? std::stoi(trials) : usual_calls; left > 0; --left) {
    const delta::Call call = any.next(dtypes, 16, std::max(chunk_size + chunk_size / 2, 40));
    const Judgement judgement = judge_model(call, {chunk_size});
    ASSERT_FALSE(judgement.mismatch) << describe(*judgement.mismatch, "row", false) << "\n" << text_of(call);
    tally += judgement.tally;
  }
  // A bound that judges little, or that no model comes near, would pass anything.
  EXPECT_GT(tally.judged, 9 * tally.not_judged);
  EXPECT_GT(tally.worst_ratio, 0.5);
}

TEST(DeltaOracle, PassesARecurrentModel) {
  expect_model_passes(0, {Dtype::fp16, Dtype::bf16, Dtype::fp32}, 60);
}

TEST(DeltaOracle, PassesAChunkedModel) {
  expect_model_passes(16, {Dtype::fp16, Dtype::bf16}, 30);
  expect_model_passes(64, {Dtype::fp16, Dtype::bf16}, 6);
}

/// Gives each token the member of the token before it, and the first token zero.
template <class Value>
HeadEdit late(Value DeltaToken::* member, const Value& zero) {
  return [member, zero](DeltaHead& head) {
    Value carried = zero;
    for (DeltaToken& token : head.tokens) std::swap(token.*member, carried);
  };
}

HeadEdit in_each_token(const std::function<void(DeltaToken&)>& edit) {
  return [edit](DeltaHead& head) { std::ranges::for_each(head.tokens, edit); };
}

HeadEdit write_lost(int token) {
  return [token](DeltaHead& head) { head.tokens.at(token).beta = 0; };
}

TEST(DeltaOracle, FailsEitherModelWithAShiftedGateOrALostWrite) {
  for (const int chunk_size : {0, 16, 64}) {
    for (const delta::Keys keys : every<delta::Keys>()) {
      const delta::Call call = call_with(
          {.heads = {1, 1, 16, 16}, .rule = {.channel_gate = chunk_size == 16}}, {.keys = keys}, {40});
      SCOPED_TRACE(text_of(call) + " in chunks of " + std::to_string(chunk_size));
      EXPECT_FALSE(judge_model(call, {chunk_size}).mismatch);
      EXPECT_TRUE(judge_model(call, {chunk_size, late(&DeltaToken::g, faulty::FloatRow(16))}).mismatch);
      const std::optional<Mismatch> lost = judge_model(call, {chunk_size, write_lost(33)}).mismatch;
      ASSERT_TRUE(lost);
      EXPECT_EQ(lost->output, Output::out);
      EXPECT_GE(lost->row, 33);
    }
  }
}

TEST(DeltaOracle, DemandsAnExactCopyOfTheStateOfAnEmptySequence) {
  const HeadEdit nudge = [](DeltaHead& head) {
    if (head.tokens.empty()) head.state[3][5] = std::nextafter(head.state[3][5], 0.0F);
  };
  const Mismatch found =
      judge_model(call_with({.heads = {1, 1, 8, 8}}, {}, {2, 0}), {16, nudge}).mismatch.value();
  EXPECT_EQ(std::tuple(found.output, found.request, found.row, found.column),
            std::tuple(Output::state, 1, 3, 5));
}

/// Divides a row by a function of its sum of squares.
Norm dividing_by(float (*divisor)(float)) {
  return [divisor](faulty::FloatRow& row) {
    const float by = divisor(std::inner_product(row.begin(), row.end(), row.begin(), 0.0F));
    for (float& value : row) value /= by;
  };
}

/// Rounds every step, as PyTorch does on a tensor of that type.
Norm norm_in(Dtype dtype) {
  return [dtype](faulty::FloatRow& row) {
    float squares = 0;
    for (const float value : row) squares += round_to(dtype, value * value);
    const float factor = round_to(dtype, 1 / std::sqrt(round_to(dtype, round_to(dtype, squares) + 1e-6F)));
    for (float& value : row) value = round_to(dtype, value * factor);
  };
}

delta::Call call_with_short_rows(Dtype dtype) {
  return call_with({.dtype = dtype, .heads = {1, 1, 16, 16}, .rule = {.l2norm = true}},
                   {.keys = delta::Keys::one_hot, .short_rows = true}, {40});
}

TEST(DeltaOracle, PassesTheNormsOfLibrariesOnShortRows) {
  for (const Norm& norm : {Norm{}, dividing_by([](float sum) { return std::sqrt(sum) + 1e-6F; }),
                           dividing_by([](float sum) { return std::sqrt(sum + 1e-12F); }),
                           dividing_by([](float sum) { return std::max(std::sqrt(sum), 1e-6F); })}) {
    for (const Dtype dtype : {Dtype::fp16, Dtype::bf16}) {
      for (const int chunk_size : {0, 16}) {
        const Judgement judgement =
            judge_model(call_with_short_rows(dtype), {.chunk_size = chunk_size, .norm = norm});
        EXPECT_FALSE(judgement.mismatch);
        EXPECT_GT(judgement.tally.judged, 9 * judgement.tally.not_judged);
      }
    }
  }
}

TEST(DeltaOracle, AllowsForSquaresThatUnderflowInANarrowNorm) {
  // In fp16 the squares of all elements but the first are 0, although they are 10% of the sum.
  faulty::FloatRow row(256, 0x1.6p-13F);
  row[0] = 0x1p-7F;
  DenseTensor stored(Dtype::fp16, 1, 1, 256);
  store_saturating(Dtype::fp16, row, stored.row(0, 0));
  const TensorView view = stored.from(0);
  const Problem problem{
      {1, 1, 256, 1}, {.l2norm = true}, {.narrow_norm = true}, view, view, view, view, view};
  const Head head = read_head(problem, {.length = 1}, 0);
  norm_in(Dtype::fp16)(row);
  const double error = std::abs(row[0] / head.k[0][0] - 1);
  EXPECT_GT(error, 0.04);
  EXPECT_LE(error, head.norm_error);
}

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
                             .gate = Gate::softplus,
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
