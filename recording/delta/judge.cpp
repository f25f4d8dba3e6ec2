// Judges a recorded call of the delta rule.
#include "oracle/delta/judge.hpp"

#include "problem/delta/contract.hpp"
#include "recording/delta/reader.hpp"
#include "recording/operations.hpp"
#include "recording/roles.hpp"
#include "support/stopwatch.hpp"

namespace attnfuzz::recording {
namespace {

namespace linear = oracle::linear;

/// These causes are conventions that a flag can state.
std::string flags_for_delta_cause(const std::string& name, const linear::Problem& problem) {
  if (name == "l2norm") return fmt::format("--l2norm {}", !problem.rule.l2norm);
  if (name == "beta_sigmoid") return fmt::format("--beta-sigmoid {}", !problem.rule.beta_sigmoid);
  if (name == "beta_doubling")
    return fmt::format("--negative-eigenvalues {}", !problem.rule.negative_eigenvalues);
  if (name == "state_layout") return fmt::format("--v-first {}", !problem.v_first);
  if (name == "narrow_state") return fmt::format("--state-dtype {}", name_of(problem.q.dtype));
  if (name == "narrow_norm") return "--narrow-norm true";
  if (name == "chunked") return "--algorithm chunked";
  return name == "no_scale" ? "--scale 1" : "";
}

void add_delta_finding(const linear::Problem& problem, const linear::Judgement& judgement,
                       const Judging& judging, Assessment& found) {
  found.finding =
      Finding{.property = "follows-recurrence",
              .failure = {fault_of(*judgement.mismatch), 0, describe_mismatch(problem, judgement, false)}};
  const Explanation explanation = linear::explain({&problem, 1}, judgement.mismatch);
  if (!explanation.where.empty()) found.finding->explanation = explanation;
  for (const std::vector<Cause>* causes : {&explanation.causes, &explanation.consistent_with}) {
    for (const Cause& cause : *causes) {
      const std::string flags = flags_for_delta_cause(cause.departures.front().name, problem);
      if (!flags.empty()) found.suggest_flags(flags);
    }
  }
  const std::optional<Cause> best =
      explanation.causes.empty() ? explanation.nearest : explanation.causes.front();
  if (best && best->departures.front().name == "unknown_start" && problem.earlier.empty() &&
      !judging.is_exported)
    found.remarks.emplace_back(
        "the file has no initial state. If the kernel was given one, save a copy from before the call as "
        "initial_state, or give --tensor initial_state=NAME");
}

/// Chooses the reading with the fewest wrong elements in a sample.
linear::Problem best_delta_reading(const RecordedDelta& recorded, oracle::Method method) {
  method = {.threads = method.threads, .is_hurried = true, .confirms = false};
  const auto wrong_in = [&](const linear::Problem& one) { return linear::judge(one, method).tally.wrong; };
  return recorded.readings.size() > 1 ? std::ranges::min(recorded.readings, {}, wrong_in)
                                      : recorded.readings.front();
}

/// Unless the algorithm is stated, this sets it: the kernel counts as recurrent if it is as accurate as one.
linear::Judgement judge_delta_reading(linear::Problem& problem, bool states_algorithm,
                                      const Judging& judging) {
  if (!states_algorithm) {
    problem.rounding.algorithm = delta::Algorithm::recurrent;
    if (auto right = linear::judge_if_right(problem, judging.method, !judging.rows)) return *std::move(right);
    problem.rounding.algorithm = delta::Algorithm::chunked;
  }
  return linear::judge(problem, judging.method, !judging.rows);
}

std::vector<std::string> delta_assumptions(const RecordedDelta& recorded, const linear::Problem& problem) {
  const bool is_recurrent = problem.rounding.algorithm == delta::Algorithm::recurrent;
  std::vector<std::string> lines = delta::assumptions_of(
      problem.rounding,
      recorded.states_algorithm ? "as stated"
      : is_recurrent            ? "since it is as accurate as one (--algorithm)"
                     : "since it would fail as a recurrent one (if it is one, give --algorithm recurrent)");
  if (recorded.readings.size() > 1)
    lines.push_back(fmt::format("it stores a state as {}, which fits best (--v-first)",
                                problem.v_first ? "[V, K]" : "[K, V]"));
  return lines;
}

/// Returns why a mismatch may be the fault of the file, or nothing if it is the kernel's.
std::string delta_ambiguity(const DeltaItems& items, const RecordedDelta& recorded,
                            const Mismatch& mismatch) {
  for (const auto& [role, usual] : {std::pair{DeltaRole::beta, "ones"}, {DeltaRole::g, "zeros"}}) {
    if (items.find(role) != nullptr) continue;
    return fmt::format(
        "the result does not match, but the file has no array for {0}. Give --tensor {0}=NAME or, if the "
        "kernel has none, save {0} as {1}",
        name_of(role), usual);
  }
  if (mismatch.output != Output::out || !recorded.are_states_equal) return "";
  return "the output does not match, but initial_state equals final_state. If the kernel updates the state "
         "in place, save a copy from before the call";
}

Judged judge_delta_output(const DeltaItems& items, const Array& out, const Judging& judging) {
  const Stopwatch watch;
  const RecordedDelta recorded = read_delta(items, out);
  linear::Problem problem = best_delta_reading(recorded, judging.method);
  const delta::Heads& heads = problem.heads;
  const double work = 4.0 * static_cast<double>(problem.tokens) * heads.v * heads.k_size * heads.v_size;
  // A step of the bound costs as much as some tens of attention's multiply-adds.
  if (!judging.rows) judging.announce(32 * work);
  const linear::Judgement judgement = judge_delta_reading(problem, recorded.states_algorithm, judging);
  const Tested tested{.dtypes = {problem.q.dtype},
                      .head_sizes = {{heads.k_size, heads.v_size}},
                      .longest_q = std::ranges::max(recorded.lengths),
                      .largest_batch = std::ssize(recorded.lengths)};
  Assessment found{delta::describe_lengths(recorded.lengths) + ", " +
                       delta::describe(problem.q.dtype, heads, problem.rule),
                   tested, judgement.tally, recorded.notes};
  if (judgement.mismatch) {
    found.ambiguity = delta_ambiguity(items, recorded, *judgement.mismatch);
    if (found.ambiguity.empty()) add_delta_finding(problem, judgement, judging, found);
  } else if (recorded.changed_slot) {
    found.finding = Finding{.property = "leaves-memory-alone",
                            .failure = {Fault::stray_write, 0,
                                        fmt::format("slot {} changed, and no sequence stores a state there",
                                                    *recorded.changed_slot)}};
  } else if (judgement.tally.judged == 0 || judgement.tally.not_judged > judgement.tally.judged) {
    found.why_unjudged =
        "most results could not be judged, because an input is not finite, or a correct kernel could give "
        "almost any value there";
  }
  SubjectResult result = found.result(judging, watch.seconds());
  result.sampled = judgement.is_sampled ? 1 : 0;
  result.scope.excluded = {.assumed = delta_assumptions(recorded, problem),
                           .never_checked = delta::never_checked(problem.rule.l2norm)};
  // An exported case has no final state only if it asks for none.
  if (items.find(DeltaRole::final_state) == nullptr && !judging.is_exported)
    result.scope.excluded.never_checked.emplace_back("the final state: the file has none");
  return {out.name, std::move(result), work, /*has_no_lse=*/true};
}

std::vector<Judged> judge_delta(const RecordedCall& call, const Judging& judging) {
  const DeltaItems items(call.archive, call.flags);
  if (call.flags.outputs.empty()) return {judge_delta_output(items, items.require(DeltaRole::out), judging)};
  std::vector<Judged> all;
  all.reserve(call.flags.outputs.size());
  for (const std::string& name : call.flags.outputs)
    all.push_back(judge_delta_output(items, array_for_flag(call.archive, name, "--output"), judging));
  return all;
}

}  // namespace

const OperationReader kDeltaReader{is_delta_call, is_query_name,
                                   [](std::string_view name) { return delta_role_named(name).has_value(); },
                                   judge_delta};

}  // namespace attnfuzz::recording
