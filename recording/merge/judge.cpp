// Judges a recorded merge.
#include <fmt/core.h>

#include "recording/merge/reader.hpp"
#include "recording/operations.hpp"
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

void add_merge_finding(const oracle::Merged& merged, const Mismatch& mismatch, Assessment& found) {
  found.finding =
      Finding{.property = "merges-parts",
              .failure = {fault_of(mismatch), 0, describe(mismatch, merge::Operation::kInfo.item, false)},
              .explanation = oracle::explain_merge({&merged, 1})};
  for (const Cause& cause : found.finding->explanation->causes) {
    if (cause.departures.size() == 1 && cause.departures.front().name == "lse_base")
      found.suggest_flags(merged.conventions.lse_base == LseBase::e ? "--lse-base 2" : "--lse-base e");
  }
}

/// Returns why too little was judged for a pass, or an empty string if enough was.
std::string why_no_pass_for_merge(const Verdict& verdict) {
  if (const auto& unjudged = verdict.unjudged) {
    return fmt::format(
        "{}% of the output could not be judged, because the parts hold NaN or infinity, or a right kernel "
        "could give any answer there",
        100 * unjudged->not_judged / unjudged->elements);
  }
  return verdict.tally.output_judged() > 0 ? "" : "there is no row to judge";
}

/// Judges the merge under each hypothesis, and reports the first one with the fewest wrong elements.
Judged judge_best_hypothesis(const RecordedMerge& recorded, const Judging& judging) {
  const oracle::Precision precision = judging.method.precision;
  const Stopwatch watch;
  const RecordedMerge::Hypothesis* best = &recorded.hypotheses.front();
  Verdict verdict = oracle::judge_merge(best->merged, precision);
  for (const auto& hypothesis : std::span(recorded.hypotheses).subspan(1)) {
    if (!verdict.mismatch) break;
    const Verdict other = oracle::judge_merge(hypothesis.merged, precision);
    if (other.tally.wrong >= verdict.tally.wrong) continue;
    best = &hypothesis;
    verdict = other;
  }
  const oracle::Merged& merged = best->merged;
  const Tested tested{.dtypes = {merged.a.out.dtype, merged.result.out.dtype},
                      .head_sizes = {{merged.size, merged.size}},
                      .longest_q = merged.tokens};
  Assessment found{outline_of_merge(merged), tested, verdict.tally, best->notes};
  if (verdict.mismatch) {
    add_merge_finding(merged, *verdict.mismatch, found);
  } else {
    found.why_unjudged = why_no_pass_for_merge(verdict);
  }
  if (judging.rows) found.remarks.emplace_back("a merge is quick to judge, so --rows was not needed");
  const double work = 2.0 * static_cast<double>(merged.tokens) * merged.heads * merged.size;
  return {recorded.output, found.result(judging, watch.seconds()), work};
}

std::vector<Judged> judge_merges(const RecordedCall& call, const Judging& judging) {
  std::vector<Judged> all;
  for (const RecordedMerge& recorded : read_merges(call.archive, call.flags))
    all.push_back(judge_best_hypothesis(recorded, judging));
  return all;
}

}  // namespace

const OperationReader kMergeReader{is_merge, is_first_parts_lse, is_merge_name, judge_merges};

}  // namespace attnfuzz::recording
