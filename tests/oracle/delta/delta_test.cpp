// The delta rule's oracle, against values worked out by hand, multiprecision and models of kernels.
#include <gmock/gmock.h>

#include "harness/operations.hpp"
#include "oracle/delta/head.hpp"
#include "oracle/delta/judge.hpp"
#include "problem/case.hpp"
#include "properties/choices.hpp"
#include "tests/oracle/delta/planted.hpp"

namespace attnfuzz::oracle::linear {
namespace {

using delta::Gate;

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

}  // namespace
}  // namespace attnfuzz::oracle::linear
