// Judges a recorded call that has gradients. Its output, if it has one, is judged first.
#include <fmt/format.h>

#include <algorithm>

#include "problem/attention/case.hpp"
#include "problem/attention/describe.hpp"
#include "problem/backward/case.hpp"
#include "recording/attention/doubts.hpp"
#include "recording/backward/recorded_backward.hpp"
#include "recording/gradient_names.hpp"
#include "recording/operations.hpp"
#include "support/stopwatch.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

/// The oracle would take days for more multiply-adds than this. Gradients cannot be sampled by rows.
constexpr double kMostBackwardWork = 0x1p48;

/// The output that the doubts of a forward call are about. Its type is the one that the gradients fit.
RecordedOutput stand_in_for_output(const RecordedBackward& recorded) {
  RecordedOutput output{.semantics = recorded.problem().semantics};
  if (output.semantics.out_dtype == Dtype::fp32) output.semantics.out_dtype = recorded.narrowest_type();
  return output;
}

/// Returns why mismatching gradients may be right, or an empty string if no interpretation makes them right.
std::string excuse_for_gradients(const RecordedBackward& recorded, const GradientArrays& arrays,
                                 const oracle::Method& method) {
  for (Doubt& doubt : doubts_about(recorded.forward(), stand_in_for_output(recorded))) {
    // The doubts about masked rows change only which rows of the output are judged.
    if (doubt.settings.masked_rows != recorded.forward().settings().masked_rows) continue;
    try {
      const RecordedBackward other({std::move(doubt.call), std::move(doubt.settings)}, arrays);
      oracle::backward::Gradients exact = other.exact(method);
      if (oracle::backward::judge(other.problem(), exact, other.results(), method).mismatch) continue;
    } catch (const Error&) {
      continue;  // The gradients do not suit that interpretation.
    }
    return "the gradients are wrong under the default assumptions, but they are right if " + doubt.condition;
  }
  return "";
}

/// Returns why too little was judged for a pass, or an empty string if enough was.
std::string why_gradients_do_not_pass(const RecordedBackward& recorded,
                                      const oracle::backward::Gradients& exact, const Verdict& verdict) {
  // A right dQ must not hide a dK that could hold anything.
  for (const auto& [output, got] : recorded.results()) {
    const std::vector<double>& bounds = exact[output].bounds;
    if (2 * std::ranges::count(bounds, oracle::kInfinity) <= std::ssize(bounds)) continue;
    return fmt::format(
        "most of {} could not be judged, because it depends on a NaN or an infinity, or on numbers so large "
        "that a correct kernel could overflow",
        symbol_of(output));
  }
  if (const auto& unjudged = verdict.unjudged) {
    return fmt::format(
        "{}% of the gradients could not be judged, because rounding errors in this arithmetic can exceed the "
        "values themselves, so zeros would pass",
        100 * unjudged->not_judged / unjudged->elements);
  }
  return verdict.tally.judged > 0 ? "" : "there is no element of a gradient to judge";
}

Finding gradient_finding(const RecordedBackward& recorded, const Mismatch& mismatch, int threads) {
  Finding finding{"gradients-match",
                  {fault_of(mismatch), 0, describe(mismatch, recorded.forward().outline(), false)}};
  oracle::backward::Evidence evidence{recorded.problem(), recorded.results()};
  // The search for a cause has only the oracle's own bounds, by which such a gradient would seem wrong.
  std::erase_if(evidence.results, [&](const auto& result) {
    return recorded.is_widened(result.first) && result.first != mismatch.output;
  });
  finding.explanation = oracle::backward::explain({&evidence, 1}, threads);
  return finding;
}

Assessment assess_gradients(const RecordedBackward& recorded, const GradientArrays& arrays,
                            const oracle::Method& method) {
  const Recording& forward = recorded.forward();
  std::vector<std::string_view> symbols;
  for (const auto& [output, got] : recorded.results()) symbols.push_back(symbol_of(output));
  Assessment found{
      .call = fmt::format(
          "{}, backward to {}{}",
          forward.describe(forward.outputs().empty() ? RecordedOutput{.semantics = forward.semantics()}
                                                     : forward.outputs().front()),
          fmt::join(symbols, ", "), arrays.find(Role::lse) != nullptr ? ", with a gradient of the LSE" : ""),
      .remarks = recorded.notes()};
  found.tested.add({attention::sizes_of(forward.outline())});

  oracle::backward::Gradients exact = recorded.exact(method);
  const auto compare = [&] {
    return oracle::backward::judge(recorded.problem(), exact, recorded.results(), method);
  };
  Verdict verdict = compare();
  const std::int64_t rows = verdict.mismatch ? recorded.exempt_masked_rows(exact) : 0;
  if (rows > 0) verdict = compare();
  if (!verdict.mismatch && rows == 0) {
    found.why_unjudged = why_gradients_do_not_pass(recorded, exact, verdict);
  } else if (!verdict.mismatch) {
    found.ambiguity = fmt::format(
        "the mask hides every key of {} whose dO is not zero. Libraries differ on such rows, and only the "
        "gradients that they add to are wrong. Make dO zero in them, or give --masked-rows zero",
        counted(rows, "row"));
  } else if (found.ambiguity = excuse_for_gradients(recorded, arrays, method); found.ambiguity.empty()) {
    found.finding = gradient_finding(recorded, *verdict.mismatch, method.threads);
  }
  found.tally = verdict.tally;
  return found;
}

void add_where(Finding& finding, std::string line) {
  if (finding.explanation) finding.explanation->where.push_back(std::move(line));
}

/// Returns one result for both passes. If both are wrong, the finding is that of the forward pass.
SubjectResult both_passes(SubjectResult forward, Assessment gradients, const Judging& judging,
                          double seconds) {
  if (!forward.findings.empty()) {
    const bool is_right = gradients.why_unjudged.empty() && gradients.ambiguity.empty();
    add_where(forward.findings.front(),
              gradients.finding
                  ? "the forward pass is wrong, and so are the gradients, which may follow from it: " +
                        gradients.finding->failure.detail
              : is_right ? "the forward pass is wrong, but the gradients are within their bounds"
                         : "the forward pass is wrong, and the gradients have no verdict");
    return forward;
  }
  if (!forward.trouble.empty() && forward.unjudged == 0) return forward;
  gradients.tally += forward.tally;
  if (!gradients.finding) {
    if (gradients.ambiguity.empty() && forward.unjudged > 0) gradients.why_unjudged = forward.why_unjudged;
  } else if (forward.passed > 0) {
    add_where(*gradients.finding, "the forward pass is right, so the fault is in the backward pass");
  }
  // The forward pass's first remark describes the call, which the result does again with its gradients.
  gradients.remarks.insert(gradients.remarks.begin(), forward.remarks.begin() + (judging.is_exported ? 0 : 1),
                           forward.remarks.end());
  SubjectResult result = gradients.result(judging, seconds);
  result.features = forward.features;
  result.sampled = forward.sampled;
  return result;
}

std::vector<Judged> judge_backward(const RecordedCall& call, const Judging& judging) {
  const Stopwatch watch;
  const GradientArrays arrays = take_gradients(call);
  const RecordedCall& forward = arrays.forward;
  const RecordedBackward recorded(Recording::read(forward.archive, forward.flags), arrays);
  if (recorded.results().empty())
    throw NoOutput("has no dq, dk or dv to judge; " + contents_of(call.archive));
  const double work = backward::kWorkFactor * recorded.forward().work(recorded.forward().rows());
  if (work > kMostBackwardWork)
    reject("its gradients take {:.1e} multiply-adds, past the limit of 2^48", work);

  std::vector<Judged> all;
  if (!forward.flags.inputs_only) all = kAttentionReader.judge(forward, judging);
  Assessment gradients = assess_gradients(recorded, arrays, judging.method);
  if (judging.rows)
    gradients.remarks.emplace_back("dK and dV sum over all rows, so the gradients are not sampled");
  if (all.size() == 1) {
    all.front().result =
        both_passes(std::move(all.front().result), std::move(gradients), judging, watch.seconds());
    return all;
  }
  // With several outputs, nothing says which of them the gradients belong to.
  const Notes& notes = recorded.forward().notes();
  gradients.remarks.insert(gradients.remarks.begin(), notes.begin(), notes.end());
  if (all.empty() && gradients.finding)
    add_where(*gradients.finding, "only the gradients were judged, and not the forward pass");
  all.push_back({"gradients", gradients.result(judging, watch.seconds()), work, /*has_no_lse=*/true});
  return all;
}

}  // namespace

const OperationReader kBackwardReader{has_gradients, is_query_name,
                                      [](std::string_view name) { return primal_named(name).has_value(); },
                                      judge_backward};

}  // namespace attnfuzz::recording
