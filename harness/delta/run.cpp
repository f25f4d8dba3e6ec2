// Runs a case on a kernel of the delta rule. Each call starts from the states that the subject left earlier.
#include "harness/delta/buffers.hpp"
#include "harness/operations.hpp"
#include "oracle/delta/judge.hpp"
#include "support/mix_bits.hpp"

namespace attnfuzz::delta {
namespace {

using oracle::linear::Judgement;
using oracle::linear::Problem;

/// A state's index is always [place or slot, head, row of K, column of V], in whichever order it is stored.
SubjectFault fault_in(const Call& call, const Problem& problem, const Judgement& judgement) {
  const Mismatch& wrong = *judgement.mismatch;
  const bool is_state = wrong.output == Output::state;
  const std::int64_t token =
      std::ranges::find(problem.sequences, wrong.request, &oracle::linear::Sequence::request)->first +
      wrong.row;
  const TensorView& view = is_state ? judgement.snapshot.state : problem.out;
  const std::byte* element = is_state ? view.address(wrong.head, wrong.row, wrong.column)
                                      : view.address(token, wrong.head, wrong.column);
  ExpectedValue expected{"out",
                         {call.packed ? 0 : wrong.request, call.packed ? token : wrong.row, wrong.head}};
  if (is_state) expected = {"final_state", {judgement.snapshot.index, wrong.head, wrong.row}};
  if (!wrong.excess) expected.index.push_back(wrong.column);
  expected.exact = wrong.excess ? judgement.exact_row : std::vector{wrong.exact};
  expected.bound = wrong.excess ? wrong.excess->limit : wrong.bound;
  return {fault_of(wrong), describe_mismatch(problem, judgement, is_unwritten(view.dtype, element)),
          std::move(expected)};
}

/// The oracle lets an unwritten element pass if its bound is infinite, or if its head is not in the sample.
void check_all_written(const LogicalCall& logical) {
  if (std::ranges::none_of(logical.call.sequences, &Sequence::is_padding))
    check_written(logical.tensors.at(Tensor::out), Fault::wrong_output);
  for (const auto& [index, state] : logical.after) check_written(*state, Fault::wrong_state);
}

void judge_call(Session& session, LogicalCall& logical, const Contract& contract) {
  const Problem problem = logical.problem(contract.rounding);
  const Judgement judgement = session.as_oracle([&] { return judge(problem, session.method); });
  logical.mismatch = judgement.mismatch;
  session.offer([&] { return logical; });
  Outcome& outcome = session.outcome;
  outcome.tally += judgement.tally;
  outcome.sampled = outcome.sampled || judgement.is_sampled;
  if (judgement.mismatch) throw fault_in(logical.call, problem, judgement);
  if (judgement.tally.not_judged > judgement.tally.judged)
    outcome.unjudged =
        "most results could not be judged, because a correct kernel could give almost any value there";
  check_all_written(logical);
}

void run_call(Session& session, const Call& call, const Contract& contract, bool is_last, StateStore& store) {
  LogicalCall logical = store.inputs_of(call);
  void* stream = session.device.select(call.launch);
  const Buffers buffers(session.arena, contract, logical);
  AttnfuzzDelta arguments = buffers.arguments();
  arguments.stream = stream;
  if (const auto seed = session.loaded.seed_schedule) seed(mix_bits(call.values.seed) + session.call);
  const auto run = [&] {
    invoke("delta", [&](auto* reason) { return session.subject.delta(&arguments, reason); });
  };
  const auto take_and_judge = [&](bool /*is_last*/) {
    buffers.take(logical);
    // The values come first, so that a kernel which reuses an input's memory can still be probed and
    // explained.
    judge_call(session, logical, contract);
    buffers.check_the_rest();
  };
  session.launch(buffers.tensors(), call.launch, {run, take_and_judge});
  if (is_last) return;
  if (session.observer.rehearse) {
    logical.after = exact_states(logical);
  } else if (!logical.tensors.contains(Tensor::out)) {
    buffers.take(logical);
  }
  store.keep(logical);
}

}  // namespace

void run_case(Session& session, const Case& c, const Contract& contract) {
  StateStore store;
  for (const Call& call : c.calls) {
    session.call = static_cast<int>(&call - c.calls.data());
    run_call(session, call, contract, &call == &c.calls.back(), store);
  }
  session.outcome.exercised = features_used(c);
}

Explanation explain_calls(const Contract& contract, const Observations& observations, int /*threads*/) {
  std::vector<Problem> evidence;
  for (const auto& [purpose, seen] : observations)
    evidence.push_back(std::any_cast<const LogicalCall&>(seen).problem(contract.rounding));
  if (evidence.empty()) return {};
  return oracle::linear::explain(evidence,
                                 std::any_cast<const LogicalCall&>(observations.begin()->second).mismatch);
}

}  // namespace attnfuzz::delta
