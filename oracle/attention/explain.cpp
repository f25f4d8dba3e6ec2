#include "oracle/attention/explain.hpp"

#include <fmt/core.h>

#include "oracle/attention/causes/excess.hpp"
#include "oracle/attention/causes/misread_inputs.hpp"
#include "oracle/attention/causes/search.hpp"
#include "oracle/attention/causes/weights.hpp"
#include "oracle/attention/causes/where.hpp"
#include "oracle/attention/open_window.hpp"

namespace attnfuzz::oracle {
namespace {

std::vector<Cause> causes_of(const std::vector<Found>& all) {
  std::vector<Cause> causes;
  causes.reserve(all.size());
  for (const Found& found : all) causes.push_back(cause_of(found));
  return causes;
}

void explain_without_cause(Search& search, std::span<const JudgedCall> calls,
                           std::span<const FaultModel> faults, Explanation& explanation) {
  explanation.consistent_with = causes_of(search.looser());
  if (!explanation.consistent_with.empty()) return;
  if (const std::optional<Search::Near> near = search.nearest()) {
    explanation.nearest = cause_of(near->found);
    explanation.nearest->text += fmt::format("; that accounts for {}% of the squared error on sampled rows",
                                             std::min(std::floor(100 * near->explained), 99.0));
  } else if (calls.size() > 1) {
    const std::vector<Found> alone = Search(calls.first(1), faults).causes();
    if (alone.empty() || alone.front().hypothesis.size() > 1) return;
    explanation.nearest = cause_of(alone.front());
    explanation.nearest->text += "; that fits this case, but not others like it";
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
  const std::vector<Found> found = search.causes();
  explanation.causes = causes_of(found);
  if (found.empty()) explain_without_cause(search, calls, faults, explanation);

  explanation.where = where_errors_lie(call, found.empty());
  explanation.weights = inferred_weights(call, found.empty() ? nullptr : &found.front().hypothesis);
  if (!further.probes.empty()) read_back(call, std::span(calls).last(further.probes.size()), explanation);
  return explanation;
}

}  // namespace attnfuzz::oracle
