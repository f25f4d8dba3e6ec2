#include "problem/result/result.hpp"

#include <fmt/core.h>

#include "support/words.hpp"

namespace attnfuzz {
namespace {

std::string part_of(std::int64_t some, std::int64_t all) {
  return fmt::format("{} of {}", with_commas(some), counted(all, "case"));
}

std::string mostly_skipped(const SubjectResult& result) {
  const std::int64_t skipped = cases_skipped(result);
  const std::int64_t all = skipped + cases_run(result);
  if (2 * skipped <= all) return "";
  return fmt::format("most cases were skipped: {} of {} were {}", with_commas(skipped), with_commas(all),
                     2 * result.too_large > skipped
                         ? "too large to run; raise \"max_work\" in the contract, or lower its limits on "
                           "lengths, heads and batches"
                         : "outside the contract, so nothing was judged in them");
}

/// A few huge cases can hold most of a run's elements, so the count of elements decides only if many cases
/// agree with it.
std::string mostly_unjudged(const SubjectResult& result) {
  const Tally& tally = result.tally;
  const std::int64_t run = cases_run(result);
  const bool most_elements = tally.output_not_judged() > tally.output_judged();
  if (2 * result.unjudged <= run && !(most_elements && 4 * result.unjudged > run)) return "";
  return fmt::format("most of the output was not judged in {}{}{}", part_of(result.unjudged, run),
                     result.why_unjudged.empty() ? "" : ". In one of them, ", result.why_unjudged);
}

std::string mostly_excused(const SubjectResult& result) {
  const std::int64_t run = cases_run(result);
  if (5 * result.excused > 4 * run) {
    return fmt::format("known failures excuse nearly every case ({}); narrow their conditions",
                       part_of(result.excused, run));
  }
  if (result.excused == 0 || 10 * result.excusable <= 9 * run) return "";
  return fmt::format(
      "known failures would excuse nearly every case: {} meet their conditions, and {} failed; narrow the "
      "conditions",
      part_of(result.excusable, run), with_commas(result.excused));
}

/// Skipped and unjudged cases may each be a minority, while together they are most of the run.
std::string mostly_lost(const SubjectResult& result) {
  const std::int64_t lost = cases_skipped(result) + result.unjudged;
  const std::int64_t all = cases_skipped(result) + cases_run(result);
  if (2 * lost <= all) return "";
  return fmt::format(
      "most cases gave no evidence: {} were skipped, and {} more had output that was not judged",
      part_of(cases_skipped(result), all), with_commas(result.unjudged));
}

std::string out_of_time(const SubjectResult& result) {
  const Features waiting = result.cut_off & unreached_features(result);
  if (waiting.empty()) return "";
  return fmt::format("the time ran out before these claimed features had a case: {}; allow more --time",
                     waiting.text());
}

std::string nothing_judged(const SubjectResult& result) {
  const bool judged = result.tally.output_judged() > 0 || (result.fuzzing && result.fuzzing->reached > 0);
  return judged ? "" : "nothing was judged";
}

}  // namespace

Features unreached_features(const SubjectResult& result) {
  Features unreached;
  for (const auto& [feature, count] : result.features) unreached.set(feature, count == 0);
  return unreached;
}

std::string lack_of_evidence(const SubjectResult& result) {
  for (const auto reason_in :
       {mostly_skipped, mostly_unjudged, mostly_excused, mostly_lost, out_of_time, nothing_judged}) {
    if (std::string reason = reason_in(result); !reason.empty()) return reason;
  }
  return "";
}

}  // namespace attnfuzz
