// Runs a case on an attention kernel, from its setup to its teardown.
#include <fmt/format.h>

#include "harness/attention/bitwise.hpp"
#include "harness/attention/call_buffers.hpp"
#include "harness/attention/cuda_values.hpp"
#include "harness/attention/judging.hpp"
#include "harness/attention/observed.hpp"
#include "harness/attention/stages/gather.hpp"
#include "harness/attention/subject_state.hpp"
#include "harness/operations.hpp"
#include "oracle/attention/accuracy.hpp"
#include "oracle/attention/evaluate.hpp"
#include "oracle/attention/exercised.hpp"
#include "problem/attention/describe.hpp"
#include "problem/attention/features_used.hpp"

namespace attnfuzz::attention {
namespace {

std::vector<double> exact_row(oracle::Problem problem, const Mismatch& mismatch) {
  const oracle::RowRange row{mismatch.request, mismatch.row, mismatch.row + 1};
  problem.rows = {&row, 1};
  std::vector<double> values;
  oracle::evaluate(problem, {oracle::Precision::cpu}, [&](std::span<const oracle::RowAnswer> answers) {
    for (const oracle::RowAnswer& answer : answers) {
      if (answer.id.head != mismatch.head) continue;
      for (const oracle::Element& element : answer.out) values.push_back(element.value);
    }
  });
  return values;
}

/// `problem` and `wrong` are those of the gathered call, if `call` has lists.
SubjectFault fault_in(const Call& call, const oracle::Problem& problem, const LogicalOutputs& outputs,
                      Mismatch wrong, const GuardedTensors& tensors) {
  std::vector<double> exact = wrong.excess ? exact_row(problem, wrong) : std::vector<double>{};
  if (call.lists) scatter(call, wrong.request, wrong.row);
  std::int64_t earlier_rows = 0;
  for (const Request& request : std::span(call.requests).first(wrong.request)) earlier_rows += request.q_len;
  const DenseTensor& output = wrong.output == Output::out          ? outputs.out
                              : wrong.output == Output::max_logits ? outputs.max_logits
                              : outputs.lse.empty()                ? outputs.lse_of_keys
                                                                   : outputs.lse;
  const bool unwritten =
      is_unwritten(output.dtype(), output.from(earlier_rows).address(wrong.row, wrong.head, wrong.column));
  const std::int64_t first_token =
      call.placement.form == Form::thd ? earlier_rows + wrong.request * call.placement.unused_rows : 0;
  return fault_at(wrong, describe(wrong, call, unwritten), tensors, first_token + wrong.row,
                  std::move(exact));
}

class CaseRun {
 public:
  CaseRun(Session& session, const Case& c, const Contract& contract)
      : session_(session), case_(c), contract_(contract) {}

  void run() {
    for (const CallGroup group : call_groups(case_)) run_group(group);
    if (auto loss = oracle::judge_accuracy(accuracy_))
      throw SubjectFault{Fault::inaccurate, *std::move(loss)};
  }

 private:
  bool may_use_gpu() const {
    return subject_.device == ATTNFUZZ_CUDA && session_.method.precision != oracle::Precision::cpu;
  }

  void run_group(CallGroup group) {
    const CallBuffers buffers(session_.arena, contract_, group, may_use_gpu());
    const Launch launch = group.front().placement.launch;
    AttnfuzzCall arguments = buffers.arguments();
    Steps steps = subject_state_.steps_for(arguments, buffers.host_indices(), launch);
    for (const Call& call : group) {
      session_.call = first_call_ + static_cast<int>(&call - case_.calls.data());
      LogicalInputs inputs = make_inputs(call, may_use_gpu() ? generate_on_gpu : nullptr);
      buffers.prepare(call, inputs);
      const OwnScoresFor& own_scores = session_.loaded.own_scores;
      const std::optional<Call> modified =
          own_scores ? std::optional(with_own_scores(call, own_scores, inputs)) : std::nullopt;
      if (const auto seed = session_.loaded.seed_schedule) seed(mix_bits(call.values.seed) + session_.call);
      steps.judge = [&](bool is_last) {
        LogicalOutputs outputs = buffers.collect(call, inputs);
        judge(modified ? *modified : call, inputs, outputs, buffers.tensors());
        if (is_last) compare_with_earlier(call, std::move(outputs));
      };
      session_.launch(buffers.tensors(), launch, steps, &call != &group.front());
    }
  }

  void judge(const Call& given, const LogicalInputs& given_inputs, const LogicalOutputs& outputs,
             const GuardedTensors& tensors) {
    const oracle::Method& method = session_.method;
    const Gathered sparse =
        given.lists ? session_.as_oracle([&] { return gathered(given, given_inputs); }) : Gathered{};
    const Call& call = given.lists ? sparse.call : given;
    const LogicalInputs& inputs = given.lists ? sparse.inputs : given_inputs;
    const Semantics semantics =
        with_stages({call.heads, call.options, contract_.conventions, contract_.arithmetic, call.dtype},
                    given, given_inputs);
    if (const auto& other = session_.observer.other_judge)
      return other(ObservedCall{call, semantics, inputs, outputs, rows_for_host(call, outputs, method).rows});
    tensors.check_the_rest();
    Judgement judgement = session_.as_oracle(
        [&] { return judge_call(call, semantics, inputs, outputs, method, may_use_gpu()); });
    Verdict& verdict = judgement.verdict;
    const Verdict statistics =
        session_.as_oracle([&] { return judge_statistics(call, semantics, inputs, outputs, method); });
    verdict.tally += statistics.tally;
    if (!verdict.mismatch) verdict.mismatch = statistics.mismatch;
    session_.offer([&] {
      return ObservedCall{
          call,
          semantics,
          inputs,
          outputs,
          rows_to_explain(rows_for_host(call, outputs, method), verdict),
          has_stages(given) ? std::make_shared<const GivenCall>(GivenCall{given, given_inputs}) : nullptr};
    });
    const auto requests = views_of(call, inputs);
    const oracle::Problem problem{semantics, requests, judgement.sample.rows};
    Outcome& outcome = session_.outcome;
    outcome.tally += verdict.tally;
    outcome.sampled = outcome.sampled || !judgement.sample.complete;
    if (const auto& wrong = verdict.mismatch) throw fault_in(given, problem, outputs, *wrong, tensors);
    // Each row of a sparse call is a request to the oracle, and a few unjudged rows still leave evidence.
    const bool has_evidence = !verdict.unjudged || (given.lists && verdict.tally.output_judged() >
                                                                       verdict.tally.output_not_judged());
    if (!has_evidence && outcome.unjudged.empty())
      outcome.unjudged = describe(*verdict.unjudged, given.lists ? Call{} : call);
    if (verdict.tally.not_judged > 0) {
      check_written(outputs.out, Fault::wrong_output);
      for (const DenseTensor* output : {&outputs.lse, &outputs.lse_of_keys, &outputs.max_logits})
        check_written(*output, Fault::wrong_lse);
    }
    if (case_.accuracy) {
      accuracy_.resize(session_.call + 1);
      accuracy_.back() =
          session_.as_oracle([&] { return oracle::measure_accuracy(problem, views_of(call, outputs)); });
    }
    // To a subject that does not claim mla, 192 and 128 are head sizes like any others.
    // Nor does it claim the mask and the cap that stand for its own scores.
    Features used = features_used(given) - (Features{Feature::mla} - contract_.features) -
                    (session_.loaded.own_scores ? kAttentionFeatures - contract_.features : Features{});
    outcome.exercised = outcome.exercised | (used - kMathFeatures);
    // The gathered call has no masks left, so they count if they have hidden a listed key.
    const Features gathered_masks =
        given.lists ? features_used(given.options) - features_used(call.options) : Features{};
    if (sparse.do_masks_hide_keys) outcome.exercised = outcome.exercised | gathered_masks;
    used = used - gathered_masks;
    if (outcome.exercised.has_all(used)) return;
    const bool on_gpu = inputs.k.is_on_gpu() && judgement.is_from_gpu;
    outcome.exercised = outcome.exercised | session_.as_oracle([&] {
      return oracle::exercised(problem, used - outcome.exercised, on_gpu);
    });
  }

  void compare_with_earlier(const Call& call, LogicalOutputs outputs) {
    const EnumSet<Variation> claimed = contract_.bitwise;
    if (claimed.empty() || session_.observer.other_judge) return;
    bool compared = false;
    for (std::size_t i = 0; i < earlier_.size(); ++i) {
      const auto ways = variations_between(case_.calls[i], call);
      if (!ways || !claimed.has_all(*ways)) continue;
      const BitComparison comparison = compare_bits(case_.calls[i], earlier_[i], call, outputs);
      compared = compared || comparison.any_rows;
      if (!comparison.difference) continue;
      const std::string how = (*ways - EnumSet<Variation>{Variation::repeat}).text();
      throw SubjectFault{Fault::bits_differ,
                         fmt::format("{}; the calls {}", *comparison.difference,
                                     how.empty() ? "are the same" : "differ only in " + how)};
    }
    session_.outcome.compared_calls += compared ? 1 : 0;
    earlier_.push_back(std::move(outputs));
  }

  Session& session_;
  const Case& case_;
  const Contract& contract_;
  const AttnfuzzSubject& subject_ = session_.subject;
  int first_call_ = session_.call;  ///< This is not 0 if the case is a part of a backward case.
  SubjectState subject_state_{session_, case_.calls, contract_};
  std::vector<LogicalOutputs> earlier_;
  std::vector<oracle::Accuracy> accuracy_;
};

}  // namespace

void run_case(Session& session, const Case& c, const Contract& contract) {
  CaseRun(session, c, contract).run();
}

}  // namespace attnfuzz::attention
