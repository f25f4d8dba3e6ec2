#include "cli/judge_merge.hpp"

#include <fmt/core.h>

#include "problem/describe.hpp"
#include "problem/stopwatch.hpp"

namespace attnfuzz::cli {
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
                  .failure = {mismatch.output == Output::out ? Fault::wrong_output : Fault::wrong_lse, 0,
                              describe_merged(mismatch, false)}};
  finding.recorded_call = outline_of_merge(merged);
  finding.explanation = oracle::explain_merge({&merged, 1});
  for (const Cause& cause : finding.explanation->causes) {
    if (cause.departures.size() > 1 || cause.departures.front().name != "lse_base") continue;
    remarks.push_back(fmt::format("if that is the kernel's convention and was meant, give --lse-base {}",
                                  merged.conventions.lse_base == LseBase::e ? "2" : "e"));
  }
  return finding;
}

/// Under the first reading with the fewest wrong elements.
SubjectResult judge_best_reading(const recording::RecordedMerge& recorded, oracle::Precision precision) {
  const Stopwatch watch;
  const recording::RecordedMerge::Reading* best = &recorded.readings.front();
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
    if (verdict.tally.judged == 0) {
      result.trouble = verdict.tally.not_judged == 0 ? "it has no row to judge"
                                                     : "nothing could be judged: the inputs hold NaN, or a "
                                                       "right kernel could give any answer";
    }
  }
  if (verdict.tally.judged > 0 && verdict.tally.not_judged > verdict.tally.judged)
    result.remarks.emplace_back("most elements could not be judged; the inputs may hold NaN or infinity");
  result.failed = verdict.mismatch ? 1 : 0;
  result.passed = status_of(result) == Status::pass ? 1 : 0;
  result.seconds = watch.seconds();
  return result;
}

}  // namespace

std::vector<Judged> judge_merge(const Options& options, const recording::Source& source,
                                const recording::Archive& archive,
                                const std::function<std::string(const std::string&)>& command_for) {
  const bool named = !options.recording.outputs.empty();
  std::vector<Judged> all;
  for (const recording::RecordedMerge& recorded : recording::read_merges(archive, options.recording)) {
    SubjectResult result = judge_best_reading(recorded, options.oracle);
    result.subject = source.path.string() + (named ? ":" + recorded.output : "");
    if (options.rows) result.remarks.emplace_back("a merge is quick to judge, so --rows was not needed");
    for (Finding& finding : result.findings) {
      finding.file = source.path;
      finding.replay = command_for(recorded.output);
    }
    all.push_back({named ? recorded.output : "", std::move(result)});
  }
  return all;
}

}  // namespace attnfuzz::cli
