#include "harness/runner.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "harness/attention/bitwise.hpp"
#include "harness/attention/call_buffers.hpp"
#include "harness/attention/cuda_values.hpp"
#include "harness/attention/judging.hpp"
#include "harness/invoke.hpp"
#include "harness/planner/run.hpp"
#include "oracle/attention/accuracy.hpp"
#include "oracle/attention/exercised.hpp"
#include "oracle/attention/judge.hpp"
#include "oracle/planner/rules.hpp"
#include "problem/attention/describe.hpp"
#include "problem/attention/features_used.hpp"
#include "support/error.hpp"
#include "support/saturating.hpp"

namespace attnfuzz {
namespace {

constexpr std::size_t kMaxWorkspace = std::size_t{1} << 36U;

void check_written(const LogicalOutputs& outputs) {
  for (const auto& [tensor, fault] :
       {std::pair{&outputs.out, Fault::wrong_output}, {&outputs.lse, Fault::wrong_lse}}) {
    const std::span<const std::byte> bytes = tensor->bytes();
    const int element = bytes_of(tensor->dtype());
    for (std::size_t at = 0; at < bytes.size(); at += element) {
      if (is_unwritten(tensor->dtype(), &bytes[at]))
        throw SubjectFault{
            fault, fmt::format("element {} in [token, head, column] order: never written", at / element)};
    }
  }
}

AttnfuzzCapacities capacities_of(const Case& c) {
  const Extents extents = extents_of(c.calls);
  AttnfuzzCapacities most{.batch = static_cast<std::int32_t>(extents.batch),
                          .total_q = static_cast<std::int32_t>(extents.q_rows),
                          .max_seqlen_q = extents.max_q_len,
                          .max_seqlen_k = extents.max_kv_len};
  for (const Call& call : c.calls) {
    most.q_heads = std::max(most.q_heads, call.heads.q);
    most.kv_heads = std::max(most.kv_heads, call.heads.kv);
    most.qk_size = std::max(most.qk_size, call.heads.qk_size);
    most.v_size = std::max(most.v_size, call.heads.v_size);
    most.num_splits = std::max(most.num_splits, call.placement.splits);
  }
  return most;
}

}  // namespace

/// One case, from the subject's setup to its teardown.
class Runner::Session {
 public:
  Session(Runner& runner, const Case& c, const OnSubjectEntry& witness, Observer* observer)
      : runner_(runner),
        subject_(*runner.subject_.entry),
        device_(runner.arena_.device()),
        case_(c),
        witness_(witness),
        observer_(observer) {}

  Outcome run() {
    try {
      if (case_.merge) {
        run_merge({subject_, runner_.contract_, runner_.arena_, runner_.method_.precision,
                   [&](bool entered) { witness_(entered ? index_ : kInHarness); },
                   observer_ != nullptr ? &observer_->merge : nullptr},
                  *case_.merge, outcome_);
      } else if (case_.split) {
        run_planner(*case_.split);
      } else {
        set_up();
        for (const CallGroup group : call_groups(case_)) run_group(group);
        if (auto loss = oracle::judge_accuracy(accuracy_))
          throw SubjectFault{Fault::inaccurate, *std::move(loss)};
      }
    } catch (const SubjectFault& fault) {
      outcome_.failure = Failure{fault.fault, index_, fault.detail};
    } catch (const OutOfMemory&) {
      // It has copied a whole sparse buffer, which says nothing about the machine or about its results.
      if (!features_used(case_).has(Feature::far_offsets)) throw;
      outcome_ = {.skipped = true};
    }
    note_tuning();
    if (is_set_up_ && subject_.teardown != nullptr && !outcome_.failed_with(Fault::crash)) {
      witness_(index_);
      subject_.teardown(state_);
    }
    witness_(kInHarness);
    return outcome_;
  }

  /// After run(): whether a compiler or an autotuner ran in a call whose results the failure is about.
  bool tuned_during(const Failure& failure) const {
    const bool compares_calls = failure.fault == Fault::bits_differ || failure.fault == Fault::inaccurate;
    return last_tuned_ && (compares_calls || *last_tuned_ == failure.call);
  }

 private:
  void note_tuning() {
    if (runner_.subject_.has_tuned && runner_.subject_.has_tuned()) last_tuned_ = index_;
  }

  bool has_other_judge() const { return observer_ != nullptr && observer_->other_judge; }

  bool may_use_gpu() const {
    return subject_.device == ATTNFUZZ_CUDA && runner_.method_.precision != oracle::Precision::cpu;
  }

  void run_planner(const SplitCase& batch) {
    witness_(index_);
    const SplitPlan plan = call_planner(subject_, batch, runner_.arena_);
    witness_(kInHarness);
    ++outcome_.tally.judged;
    if (auto broken = oracle::judge_split(batch, plan)) {
      ++outcome_.tally.wrong;
      throw SubjectFault{Fault::wrong_split, *std::move(broken)};
    }
    outcome_.exercised = features_used(case_);
    outcome_.unlike_vllm = !oracle::matches_vllm(batch, plan);
  }

  void set_up() {
    if (subject_.setup != nullptr) {
      const AttnfuzzCapacities capacities = capacities_of(case_);
      witness_(index_);
      invoke("setup",
             [&](auto* reason) { return subject_.setup(&capacities, &state_, &workspace_bytes_, reason); });
      device_.download({});
      witness_(kInHarness);
    }
    is_set_up_ = true;
    if (workspace_bytes_ == 0) return;
    if (workspace_bytes_ > kMaxWorkspace)
      throw Error(fmt::format("the subject asks for {} bytes of workspace", workspace_bytes_));
    const Placement& placement = case_.calls.front().placement;
    const std::int64_t bytes = round_up(static_cast<std::int64_t>(workspace_bytes_), 256);
    workspace_ = runner_.arena_.reserve(Role::workspace, bytes, placement.guard);
    device_.select(placement.launch);
    // All ones are NaN in every float type, and -1 as an integer.
    device_.fill(workspace_, std::byte{0xff}, bytes);
  }

  void run_group(CallGroup group) {
    CallBuffers stage(runner_.arena_, runner_.contract_, group);
    const Launch launch = group.front().placement.launch;
    AttnfuzzCall arguments = stage.arguments();
    arguments.workspace = workspace_;
    arguments.workspace_bytes = workspace_bytes_;
    arguments.stream = device_.select(launch);
    const std::function<void()> run_step = [&] {
      invoke("run", [&](auto* reason) { return subject_.run(state_, &arguments, reason); });
    };

    for (const Call& call : group) {
      index_ = static_cast<int>(&call - case_.calls.data());
      const LogicalInputs inputs = make_inputs(call, may_use_gpu() ? generate_on_gpu : nullptr);
      stage.prepare(call, inputs);
      if (runner_.subject_.seed_schedule != nullptr)
        runner_.subject_.seed_schedule(mix_bits(call.values.seed) + index_);
      witness_(index_);
      if (launch != Launch::graph) {
        execute(stage, arguments, run_step);
        // Loading a kernel for its first launch waits for the device, which lets late inputs arrive in time.
        if (device_.was_waited_for()) {
          witness_(kInHarness);
          const Tally before = outcome_.tally;
          judge(call, inputs, collect(stage, call, inputs));
          outcome_.tally = before;
          witness_(index_);
          execute(stage, arguments, run_step);
        }
      } else {
        if (&call == &group.front()) {
          execute(stage, arguments, run_step);
          device_.capture(run_step);
        }
        execute(stage, arguments, [&] { device_.replay(); });
      }
      witness_(kInHarness);
      LogicalOutputs outputs = collect(stage, call, inputs);
      judge(call, inputs, outputs);
      compare_with_earlier(call, std::move(outputs));
      note_tuning();
    }
  }

  LogicalOutputs collect(CallBuffers& stage, const Call& call, const LogicalInputs& inputs) const {
    LogicalOutputs outputs = stage.collect(call, inputs);
    if (!has_other_judge()) stage.check_the_rest();
    return outputs;
  }

  void execute(const CallBuffers& stage, const AttnfuzzCall& arguments, const std::function<void()>& work) {
    if (runner_.contract_.zeroed_workspace && workspace_ != nullptr)
      device_.fill(workspace_, std::byte{0}, workspace_bytes_);
    stage.upload();
    try {
      const AttnfuzzHostIndices host = stage.host_indices();
      if (subject_.plan != nullptr)
        invoke("plan", [&](auto* reason) { return subject_.plan(state_, &arguments, &host, reason); });
      work();
    } catch (const SubjectFault&) {
      // Drains the stream. If the complaint came of an illegal address, this throws the graver fault.
      device_.download({});
      throw;
    }
    stage.download();
  }

  void judge(const Call& call, const LogicalInputs& inputs, const LogicalOutputs& outputs) {
    const Contract& contract = runner_.contract_;
    const oracle::Method& method = runner_.method_;
    const Semantics semantics{call.heads, call.options, contract.conventions, contract.arithmetic,
                              call.dtype};
    if (has_other_judge())
      return observer_->other_judge(
          {call, semantics, inputs, outputs, rows_for_host(call, outputs, method).rows});
    const auto [sample, verdict] = judge_call(call, semantics, inputs, outputs, method, may_use_gpu());
    if (observer_ != nullptr && observer_->call == index_) {
      observer_->seen = ObservedCall{call, semantics, inputs, outputs,
                                     rows_to_explain(rows_for_host(call, outputs, method), verdict)};
    }
    const auto requests = views_of(call, inputs);
    const auto results = views_of(call, outputs);
    const oracle::Problem problem{semantics, requests, sample.rows};
    outcome_.tally += verdict.tally;
    outcome_.sampled = outcome_.sampled || !sample.complete;
    if (const auto& wrong = verdict.mismatch) {
      const bool in_lse = wrong->output == Output::lse;
      const TensorView& view = in_lse ? results[wrong->request].lse : results[wrong->request].out;
      const bool unwritten = is_unwritten(view.dtype, view.address(wrong->row, wrong->head, wrong->column));
      throw SubjectFault{fault_of(*wrong), describe(*wrong, call, unwritten)};
    }
    if (verdict.unjudged && outcome_.unjudged.empty()) outcome_.unjudged = describe(*verdict.unjudged, call);
    // An infinite bound admits any value, but not none.
    if (verdict.tally.not_judged > 0) check_written(outputs);
    if (case_.accuracy) {
      accuracy_.resize(index_ + 1);
      accuracy_.back() = oracle::measure_accuracy(problem, results);
    }
    // To a subject that does not claim mla, 192 and 128 are head sizes like any others.
    const Features used = features_used(call) - (Features{Feature::mla} - contract.features);
    outcome_.exercised = outcome_.exercised | (used - kMathFeatures);
    if (!outcome_.exercised.has_all(used))
      outcome_.exercised = outcome_.exercised | oracle::exercised(problem, used - outcome_.exercised);
  }

  void compare_with_earlier(const Call& call, LogicalOutputs outputs) {
    const EnumSet<Variation> claimed = runner_.contract_.bitwise;
    if (claimed.empty() || has_other_judge()) return;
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
    outcome_.compared_calls += compared ? 1 : 0;
    earlier_.push_back(std::move(outputs));
  }

  Runner& runner_;
  const AttnfuzzSubject& subject_;
  Device& device_;
  const Case& case_;
  const OnSubjectEntry& witness_;
  Observer* observer_;

  bool is_set_up_ = false;
  void* state_ = nullptr;
  std::byte* workspace_ = nullptr;
  std::size_t workspace_bytes_ = 0;
  int index_ = 0;
  std::optional<int> last_tuned_;  ///< The index of a call.
  std::vector<LogicalOutputs> earlier_;
  std::vector<oracle::Accuracy> accuracy_;
  Outcome outcome_;
};

Runner::Runner(LoadedSubject subject, Contract contract, Device& device, oracle::Method method)
    : subject_(std::move(subject)), contract_(std::move(contract)), arena_(device), method_(method) {
  if (contract_.has(Feature::planner) != (subject_.entry->split != nullptr)) {
    throw Error("a contract has the feature planner exactly if its subject has a split function");
  }
  if (contract_.has(Feature::merge) != merges(*subject_.entry))
    throw Error("a contract has the feature merge exactly if its subject has a merge function");
}

const char* contract_text_of(const AttnfuzzSubject& subject) {
  if (subject.contract != nullptr) return subject.contract;
  if (merges(subject)) return R"({"features": ["merge"]})";
  return subject.split != nullptr ? R"({"features": ["planner"]})" : "{}";
}

Outcome Runner::run(const Case& c, const OnSubjectEntry& witness, Observer* observer) {
  if (c.split.has_value() != contract_.has(Feature::planner) ||
      c.merge.has_value() != contract_.has(Feature::merge))
    return {Failure{Fault::refusal, 0, *violation(contract_, c)}};
  for (const Call& call : c.calls) {
    if (call.placement.form != contract_.form)
      return {Failure{Fault::refusal, 0, *violation(contract_, {{call}})}};
  }
  // An autotuner's trial runs can leave anything in the buffers, so such a run was only the warm-up. A
  // session ends at its first failure, so each call may need one of its own.
  for (int warm_ups = 0, warmed = -1;; ++warm_ups) {
    Session session(*this, c, witness, observer);
    Outcome outcome = session.run();
    outcome.warm_ups = warm_ups;
    const bool spoiled = outcome.failure && !outcome.ends_worker() && !outcome.failed_with(Fault::refusal) &&
                         !outcome.failed_with(Fault::error);
    if (!spoiled || !session.tuned_during(*outcome.failure) || outcome.failure->call <= warmed)
      return outcome;
    warmed = outcome.failure->call;
  }
}

}  // namespace attnfuzz
