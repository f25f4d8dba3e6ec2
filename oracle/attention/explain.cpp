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

void explain_without_cause(Search& search, std::span<const JudgedCall> scenes,
                           std::span<const FaultModel> slips, Explanation& explanation) {
  explanation.consistent_with = causes_of(search.looser());
  if (!explanation.consistent_with.empty()) return;
  if (const std::optional<Search::Near> near = search.nearest()) {
    explanation.nearest = cause_of(near->found);
    explanation.nearest->text += fmt::format("; that accounts for {}% of the squared error on sampled rows",
                                             std::min(std::floor(100 * near->explained), 99.0));
  } else if (scenes.size() > 1) {
    const std::vector<Found> alone = Search(scenes.first(1), slips).causes();
    if (alone.empty() || alone.front().reading.size() > 1) return;
    explanation.nearest = cause_of(alone.front());
    explanation.nearest->text += "; that fits this case, but not others like it";
  }
}

}  // namespace

Explanation explain(const Evidence& call, int threads, const FurtherCalls& further) {
  std::deque<MisreadInputs> misread;
  const auto scene_of = [&](Evidence evidence) {
    evidence.problem = with_settled_window(evidence.problem, evidence.outputs);
    return JudgedCall(misread.emplace_back(evidence).evidence(), threads);
  };
  std::vector<JudgedCall> scenes{scene_of(call)};
  if (!scenes.front().residual().first_wrong) return explain_excess(scenes.front(), threads);
  for (const std::span<const Evidence> calls : {further.alike, further.probes}) {
    for (const Evidence& evidence : calls) scenes.push_back(scene_of(evidence));
  }
  const JudgedCall& scene = scenes.front();
  Explanation explanation{.by_head = map_by_head(scene), .by_column = map_by_column(scene)};

  const std::vector<FaultModel> slips = slips_for(scene.evidence());
  Search search(scenes, slips);
  const std::vector<Found> found = search.causes();
  explanation.causes = causes_of(found);
  if (found.empty()) explain_without_cause(search, scenes, slips, explanation);

  explanation.where = where_errors_lie(scene, found.empty());
  explanation.weights = inferred_weights(scene, found.empty() ? nullptr : &found.front().reading);
  if (!further.probes.empty()) read_back(scene, std::span(scenes).last(further.probes.size()), explanation);
  return explanation;
}

}  // namespace attnfuzz::oracle
