// Runs a backward case. If the subject has a forward pass, that runs first, as a case of its own.
#include <fmt/format.h>

#include "harness/attention/judging.hpp"
#include "harness/attention/subject_state.hpp"
#include "harness/backward/observed.hpp"
#include "harness/operations.hpp"
#include "oracle/attention/exercised.hpp"
#include "problem/attention/describe.hpp"

namespace attnfuzz::backward {
namespace {

/// A deterministic call runs this many times.
constexpr int kDeterministicRuns = 3;

Tensor primal_of(Output output) { return is_of_keys(output) ? Tensor::k : Tensor::q; }

/// Whether the statistical test applies.
bool has_random_operands(const Pass& c) {
  return c.call.values.scores <= ScorePattern::peaked && c.dout.pattern == ValuePattern::normal &&
         c.dout.broadcast.empty();
}

void compare_bits(const LogicalGradients& first, const LogicalGradients& again) {
  for (const auto& [output, tensor] : first) {
    const std::span<const std::byte> bytes = tensor.bytes();
    const auto at = std::ranges::mismatch(bytes, again.at(output).bytes()).in1;
    if (at == bytes.end()) continue;
    const std::int64_t element = (at - bytes.begin()) / bytes_of(tensor.dtype());
    const std::int64_t token = element / tensor.columns() / tensor.heads();
    const std::int64_t head = element / tensor.columns() % tensor.heads();
    const std::int64_t column = element % tensor.columns();
    throw SubjectFault{
        Fault::bits_differ,
        fmt::format("{}, token {}, head {}, column {}: {} in one run and {} in another, although the "
                    "call is deterministic",
                    symbol_of(output), token, head, column, tensor.from(0).at(token, head, column),
                    again.at(output).from(0).at(token, head, column))};
  }
}

class BackwardRun {
 public:
  BackwardRun(Session& session, const Pass& c, const Contract& contract)
      : session_(session), contract_(contract), placed_(c), seen_{c} {
    placed_.call.placement.with_lse = true;
    Call& call = seen_.c.call;
    seen_.inputs = make_inputs(call);
    if (const OwnScoresFor& own_scores = session.loaded.own_scores)
      call = with_own_scores(call, own_scores, seen_.inputs);
    seen_.semantics = {call.heads, call.options, contract.conventions, contract.arithmetic, call.dtype};
    seen_.upstream = make_upstream(c);
    if (session.observer.call == session.call) seen_.forward = std::exchange(session.observer.seen, {});
  }

  void run() {
    const ProblemViews views(seen_);
    // A subject with a forward pass of its own does not need the oracle's.
    const bool needs_oracle =
        !contract_.with_forward || (session_.method.judges && !session_.observer.rehearse);
    oracle::backward::Gradients exact;
    if (needs_oracle)
      exact = session_.as_oracle(
          [&] { return oracle::backward::gradients_of(views.problem(), session_.method, may_use_gpu()); });
    const LogicalOutputs saved = saved_results(exact, placed_.call.dtype);
    const attention::SubjectState state(session_, {&placed_.call, 1}, contract_);
    const GradientBuffers buffers(session_.arena, contract_, placed_);
    buffers.prepare(seen_.inputs, saved, seen_.upstream);
    AttnfuzzCall arguments = buffers.arguments();
    const Launch launch = placed_.call.placement.launch;
    Steps steps = state.steps_for(arguments, buffers.host_indices(), launch, "backward");
    bool is_judged = false;
    steps.judge = [&](bool is_last) {
      LogicalGradients gradients = buffers.collect();
      buffers.tensors().check_the_rest();
      if (is_judged) return compare_bits(seen_.gradients, gradients);
      seen_.gradients = std::move(gradients);
      judge(views.problem(), exact, buffers.tensors());
      is_judged = is_last;
    };
    const bool repeats = placed_.deterministic && !session_.observer.rehearse;
    for (int run = 0; run < (repeats ? kDeterministicRuns : 1); ++run) {
      if (const auto seed = session_.loaded.seed_schedule) seed(mix_bits(placed_.call.values.seed) + run);
      session_.launch(buffers.tensors(), launch, steps);
    }
    session_.outcome.compared_calls += repeats ? kDeterministicRuns - 1 : 0;
    if (!contract_.with_forward && is_judged) count_features(views.problem(), saved);
  }

 private:
  bool may_use_gpu() const { return session_.subject.device == ATTNFUZZ_CUDA; }

  void judge(const oracle::backward::Problem& problem, oracle::backward::Gradients& exact,
             const GuardedTensors& tensors) {
    session_.offer([&] { return seen_; });
    const oracle::backward::Results results = results_of(seen_.gradients);
    const Verdict verdict = session_.as_oracle([&] {
      Verdict found = oracle::backward::judge(problem, exact, results, session_.method);
      if (!found.mismatch && has_random_operands(placed_))
        found.mismatch =
            oracle::backward::test_long_sums(problem, exact, results, session_.method, may_use_gpu());
      return found;
    });
    Outcome& outcome = session_.outcome;
    outcome.tally += verdict.tally;
    if (verdict.unjudged) outcome.unjudged = describe(*verdict.unjudged, Call{});
    if (const auto& wrong = verdict.mismatch) {
      const Call& call = placed_.call;
      const DenseTensor& got = seen_.gradients.at(wrong->output);
      const bool unwritten = std::isnan(wrong->got) && first_unwritten(got);
      const Tensor primal = primal_of(wrong->output);
      const oracle::backward::Bounded& values = exact[wrong->output];
      std::vector<double> row;
      if (wrong->excess) {
        const Call packed{.requests = call.requests};
        const auto first =
            values.values.begin() +
            values.index(token_index(packed, primal, wrong->request, wrong->row), wrong->head, 0);
        row.assign(first, first + values.columns);
      }
      throw fault_at(*wrong, describe(*wrong, call, unwritten), tensors,
                     token_index(call, primal, wrong->request, wrong->row), std::move(row));
    }
    for (const auto& [output, tensor] : seen_.gradients) {
      if (verdict.tally.not_judged > 0) check_written(tensor, Fault::wrong_gradient);
    }
    outcome.exercised = outcome.exercised | (features_used(placed_) & kOnlyInBackward);
  }

  /// An option counts as exercised if it changes the forward pass.
  void count_features(const oracle::backward::Problem& problem, const LogicalOutputs& saved) {
    const Features used = features_used(seen_.c) - (Features{Feature::mla} - contract_.features);
    const RowSample sample = rows_for_host(seen_.c.call, saved, session_.method);
    session_.outcome.exercised =
        session_.outcome.exercised | (used - kMathFeatures) | session_.as_oracle([&] {
          return oracle::exercised({problem.semantics, problem.requests, sample.rows}, used & kMathFeatures);
        });
  }

  Session& session_;
  const Contract& contract_;
  Pass placed_;  ///< The case as the subject gets it, which is always with a log-sum-exp.
  BackwardCall seen_;
};

}  // namespace

void run_case(Session& session, const Case& c, const Contract& contract) {
  Outcome& outcome = session.outcome;
  const auto tear_down = [&] {
    const auto teardown = std::exchange(session.teardown, nullptr);
    if (!teardown) return;
    session.on_entry(session.call);
    teardown();
    session.on_entry(kInHarness);
  };
  for (const Pass& pass : c.calls) {
    tear_down();
    session.call = static_cast<int>(&pass - c.calls.data());
    if (contract.with_forward) {
      // A run counts the evidence on the gradients only.
      const Outcome before = outcome;
      attention::run_case(session, {{pass.call}}, contract);
      outcome.tally = before.tally;
      outcome.unjudged = before.unjudged;
      outcome.sampled = before.sampled;
      tear_down();
    }
    BackwardRun(session, pass, contract).run();
  }
}

}  // namespace attnfuzz::backward
