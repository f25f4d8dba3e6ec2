#include "recording/merge/judge.hpp"

#include <fmt/core.h>

#include "problem/attention/describe.hpp"
#include "recording/merge/reader.hpp"
#include "support/stopwatch.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

std::string outline_of_merge(const oracle::Merged& merged) {
  const Dtype dtype = merged.result.out.dtype;
  return fmt::format("a merge of {}, {} of {}, {}{}, LSEs {} in base {}{}", counted(merged.tokens, "token"),
                     counted(merged.heads, "head"), merged.size, name_of(dtype),
                     merged.a.out.dtype == dtype ? "" : fmt::format(" from {}", name_of(merged.a.out.dtype)),
                     merged.lse_layout == LseLayout::ht ? "[heads, tokens]" : "[tokens, heads]",
                     name_of(merged.conventions.lse_base),
                     merged.result.lse.data != nullptr ? ", with the merged one" : "");
}

Finding finding_in_merge(const oracle::Merged& merged, const Mismatch& mismatch,
                         std::vector<std::string>& remarks) {
  Finding finding{.property = "merges-parts",
                  .failure = {fault_of(mismatch), 0, describe(mismatch, "token", false)}};
  finding.recorded_call = outline_of_merge(merged);
  finding.explanation = oracle::explain_merge({&merged, 1});
  for (const Cause& cause : finding.explanation->causes) {
    if (cause.departures.size() > 1 || cause.departures.front().name != "lse_base") continue;
    remarks.push_back(fmt::format("if that is the kernel's convention and was meant, give --lse-base {}",
                                  merged.conventions.lse_base == LseBase::e ? "2" : "e"));
  }
  return finding;
}

/// Why the lack of a mismatch is no pass. The result is empty if it is one.
std::string why_no_pass_for_merge(const Verdict& verdict) {
  if (const auto& unjudged = verdict.unjudged) {
    return fmt::format(
        "{}% of the output could not be judged, because the parts hold NaN or infinity, or a right kernel "
        "could "
        "give any answer there",
        100 * unjudged->not_judged / unjudged->elements);
  }
  return verdict.tally.output_judged() > 0 ? "" : "there is no row to judge";
}

/// Under the first reading with the fewest wrong elements.
SubjectResult judge_best_reading(const RecordedMerge& recorded, oracle::Precision precision) {
  const Stopwatch watch;
  const RecordedMerge::Reading* best = &recorded.readings.front();
  Verdict verdict = oracle::judge_merge(best->merged, precision);
  for (const auto& reading : std::span(recorded.readings).subspan(1)) {
    if (!verdict.mismatch) break;
    const Verdict other = oracle::judge_merge(reading.merged, precision);
    if (other.tally.wrong >= verdict.tally.wrong) continue;
    best = &reading;
    verdict = other;
  }
  SubjectResult result{.tally = verdict.tally, .remarks = best->notes};
  if (verdict.mismatch) {
    result.findings.push_back(finding_in_merge(best->merged, *verdict.mismatch, result.remarks));
  } else {
    result.remarks.insert(result.remarks.begin(), "read as " + outline_of_merge(best->merged));
    result.trouble = result.why_unjudged = why_no_pass_for_merge(verdict);
    result.unjudged = result.trouble.empty() ? 0 : 1;
  }
  const oracle::Merged& merged = best->merged;
  result.scope.tested = {.dtypes = {merged.a.out.dtype, merged.result.out.dtype},
                         .head_sizes = {{merged.size, merged.size}},
                         .longest_q = merged.tokens};
  result.failed = verdict.mismatch ? 1 : 0;
  result.passed = status_of(result) == Status::pass ? 1 : 0;
  result.seconds = watch.seconds();
  return result;
}

}  // namespace

std::vector<Judged> judge_merges(const RecordedCall& call, const Judging& judging) {
  std::vector<Judged> all;
  for (const RecordedMerge& recorded : read_merges(call.archive, call.flags)) {
    SubjectResult result = judge_best_reading(recorded, judging.method.precision);
    if (judging.rows) result.remarks.emplace_back("a merge is quick to judge, so --rows was not needed");
    all.push_back({call.flags.outputs.empty() ? "" : recorded.output, std::move(result)});
  }
  return all;
}

}  // namespace attnfuzz::recording
