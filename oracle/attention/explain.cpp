#include "oracle/attention/explain.hpp"

#include <fmt/core.h>

#include "oracle/attention/causes/displacement.hpp"
#include "oracle/attention/causes/excess.hpp"
#include "oracle/attention/causes/misread_inputs.hpp"
#include "oracle/attention/causes/non_finite.hpp"
#include "oracle/attention/causes/search.hpp"
#include "oracle/attention/causes/weights.hpp"
#include "oracle/attention/causes/where.hpp"
#include "oracle/attention/open_window.hpp"

#include <algorithm>

namespace attnfuzz::oracle {
namespace {

constexpr std::int64_t kMostKeysForPairs = 4096;

std::vector<Cause> causes_of(const std::vector<Found>& all) {
  std::vector<Cause> causes;
  causes.reserve(all.size());
  for (const Found& found : all) causes.push_back(cause_of(found));
  return causes;
}

/// Rounding the scale, or a scaled Q, looks much like a scale that is slightly off.
bool may_be_rounding(const Found& found) {
  constexpr double kCoarsestRoundoff = 0x1p-7;
  return std::ranges::any_of(found.hypothesis, [](const Change& change) {
    return change.fault->number == Number::factor && std::abs(change.value - 1) < kCoarsestRoundoff;
  });
}

/// A fault with a narrow trigger leaves most of the longer calls correct. So if a longer call does fail, a
/// cause needs to match only the calls that fail.
std::vector<Found> causes_in_failing_calls(std::span<const JudgedCall> calls,
                                           std::span<const FaultModel> faults) {
  const auto lengths_of = [](const JudgedCall& call) {
    const RequestInputs& last = call.evidence().problem.requests.back();
    return std::pair(last.q_len, last.kv_len);
  };
  std::vector<JudgedCall> failing;
  bool has_longer = false;
  for (const JudgedCall& call : calls) {
    const bool is_longer = lengths_of(call) != lengths_of(calls.front());
    if (is_longer && !call.residual().first_wrong) continue;
    failing.push_back(call);
    has_longer = has_longer || is_longer;
  }
  return has_longer && failing.size() < calls.size() ? Search(failing, faults).causes(Search::Depth::singles)
                                                     : std::vector<Found>{};
}

void explain_without_cause(Search& search, std::span<const JudgedCall> calls,
                           std::span<const FaultModel> faults, Explanation& explanation) {
  const std::vector<Found> alone =
      calls.size() > 1 ? Search(calls.first(1), faults).causes(Search::Depth::singles) : std::vector<Found>{};
  if (!alone.empty()) {
    explanation.nearest = cause_of(alone.front());
    explanation.nearest->text += "; that fits this case, but not others like it";
    explanation.is_refuted = true;
  } else if (const std::optional<Search::Near> near = search.nearest()) {
    explanation.nearest = cause_of(near->found);
    explanation.nearest->text += fmt::format("; that accounts for {}% of the squared error on sampled rows",
                                             std::min(std::floor(100 * near->explained), 99.0));
  }
}

}  // namespace

Explanation explain(const Evidence& failing, int threads, const FurtherCalls& further) {
  std::deque<MisreadInputs> misread;
  const auto judged = [&](Evidence evidence) {
    evidence.problem = with_settled_window(evidence.problem, evidence.outputs);
    return JudgedCall(misread.emplace_back(evidence).evidence(), threads);
  };
  std::vector<JudgedCall> calls{judged(failing)};
  if (!calls.front().residual().first_wrong) return explain_excess(calls.front(), threads);
  for (const std::span<const Evidence> group : {further.alike, further.probes}) {
    for (const Evidence& evidence : group) calls.push_back(judged(evidence));
  }
  const JudgedCall& call = calls.front();
  Explanation explanation{.by_head = map_by_head(call), .by_column = map_by_column(call)};

  const std::vector<FaultModel> faults = fault_models_for(call.evidence());
  Search search(calls, faults);
  // A live case that stayed long when it was shrunk has a fault of its length, and not two ordinary mistakes.
  const bool stayed_long =
      calls.size() > 1 && std::ranges::any_of(failing.problem.requests, [](const RequestInputs& request) {
        return request.kv_len > kMostKeysForPairs;
      });
  std::vector<Found> found = search.causes(stayed_long ? Search::Depth::singles : Search::Depth::pairs);
  if (found.empty()) found = causes_in_failing_calls(calls, faults);
  if (std::ranges::all_of(found, may_be_rounding)) explanation.consistent_with = causes_of(search.looser());
  if (!explanation.consistent_with.empty()) found.clear();
  explanation.causes = causes_of(found);
  if (found.empty() && explanation.consistent_with.empty())
    explain_without_cause(search, calls, faults, explanation);

  explanation.where = where_errors_lie(call, found.empty());
  explanation.weights = inferred_weights(call, found.empty() ? nullptr : &found.front().hypothesis);
  if (!further.probes.empty()) read_back(call, std::span(calls).last(further.probes.size()), explanation);
  if (std::string displaced = found.empty() ? displacement_in(call) : ""; !displaced.empty()) {
    explanation.where.push_back(std::move(displaced));
    // The probes' columns are displaced too, so they would seem to show lost keys.
    explanation.keys.clear();
  }
  if (call.symptoms().not_finite == 0) return explanation;
  std::vector<JudgedCall> compared = calls;
  for (const Evidence& evidence : further.contrasts) compared.push_back(judged(evidence));
  std::ranges::move(traits_of_non_finite_rows(compared), std::back_inserter(explanation.where));
  return explanation;
}

}  // namespace attnfuzz::oracle
