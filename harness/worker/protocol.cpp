#include "harness/worker/protocol.hpp"

#include <nlohmann/json.hpp>
#include <span>

// CBOR rather than JSON text, since paths and a subject's words need not be UTF-8.

namespace attnfuzz {
namespace {

using nlohmann::json;

std::string packed(const json& value) {
  std::string bytes;
  json::to_cbor(value, bytes);
  return bytes;
}

json unpacked(std::string_view bytes) { return json::from_cbor(bytes.begin(), bytes.end()); }

json json_of_causes(std::span<const Cause> causes) {
  json list = json::array();
  for (const Cause& cause : causes) {
    json departures = json::array();
    for (const auto& [name, fit] : cause.departures)
      departures.push_back(fit ? json::array({name, fit->value, fit->low, fit->high}) : json::array({name}));
    list.push_back(json::array({departures, cause.text}));
  }
  return list;
}

std::vector<Cause> causes_of(const json& list) {
  std::vector<Cause> causes;
  for (const json& one : list) {
    Cause& cause = causes.emplace_back(Cause{.text = one[1]});
    for (const json& departure : one[0]) {
      cause.departures.push_back({departure[0]});
      if (departure.size() > 1)
        cause.departures.back().fit = Departure::Fit{departure[1], departure[2], departure[3]};
    }
  }
  return causes;
}

json json_of_map(const ErrorMap& map) { return json::array({map.lines, map.cells, map.across, map.ratios}); }
ErrorMap map_of(const json& one) { return {one[0], one[1], one[2], one[3]}; }

}  // namespace

std::string encode(const std::vector<Listing>& listings) {
  json list = json::array();
  for (const Listing& one : listings)
    list.push_back(json::array({one.name, one.summary, one.device, one.contract, one.amendable,
                                one.untested.parameters, one.untested.gradients, one.has_default_budget}));
  return packed(list);
}

std::vector<Listing> decode_listings(std::string_view bytes) {
  std::vector<Listing> listings;
  for (const json& one : unpacked(bytes))
    listings.push_back({one[0], one[1], one[2], one[3], one[4], {one[5], one[6]}, one[7]});
  return listings;
}

std::string encode(const Opening& opening) {
  return packed(json::array(
      {opening.library, opening.index, opening.contract, opening.method.precision, opening.method.threads}));
}

Opening decode_opening(std::string_view bytes) {
  const json one = unpacked(bytes);
  return {one[0], one[1], one[2], {one[3], one[4]}};
}

std::string encode(const Outcome& outcome) {
  const Tally& tally = outcome.tally;
  json all{{"tally", json::array({tally.judged, tally.not_judged, tally.wrong, tally.worst_ratio,
                                  tally.lse_judged, tally.lse_not_judged})},
           {"unjudged", outcome.unjudged},
           {"exercised", outcome.exercised.members()},
           {"compared_calls", outcome.compared_calls},
           {"sampled", outcome.sampled},
           {"skipped", outcome.skipped},
           {"warm_ups", outcome.warm_ups},
           {"unlike_vllm", outcome.unlike_vllm}};
  if (const auto& failure = outcome.failure)
    all["failure"] = json::array({failure->fault, failure->call, failure->detail});
  return packed(all);
}

Outcome decode_outcome(std::string_view bytes) {
  const json all = unpacked(bytes);
  const json& tally = all["tally"];
  Outcome outcome{.tally = {tally[0], tally[1], tally[2], tally[3], tally[4], tally[5]},
                  .compared_calls = all["compared_calls"],
                  .sampled = all["sampled"],
                  .unjudged = all["unjudged"],
                  .unlike_vllm = all["unlike_vllm"]};
  outcome.skipped = all["skipped"];
  outcome.warm_ups = all["warm_ups"];
  for (const json& feature : all["exercised"]) outcome.exercised.set(feature);
  if (const auto failure = all.find("failure"); failure != all.end())
    outcome.failure = Failure{(*failure)[0], (*failure)[1], (*failure)[2]};
  return outcome;
}

std::string encode(const Viewing& viewing) {
  return packed(json::array({viewing.case_text, viewing.call, viewing.purpose}));
}

Viewing decode_viewing(std::string_view bytes) {
  const json one = unpacked(bytes);
  return {one[0], one[1], one[2]};
}

std::string encode(const Explanation& explanation) {
  json all{{"causes", json_of_causes(explanation.causes)},
           {"consistent_with", json_of_causes(explanation.consistent_with)},
           {"where", explanation.where},
           {"keys", explanation.keys},
           {"by_head", json_of_map(explanation.by_head)},
           {"by_column", json_of_map(explanation.by_column)}};
  if (explanation.nearest) all["nearest"] = json_of_causes({&*explanation.nearest, 1});
  if (const auto& weights = explanation.weights)
    all["weights"] =
        json::array({weights->row, weights->source, weights->first_key, weights->expected, weights->actual});
  return packed(all);
}

Explanation decode_explanation(std::string_view bytes) {
  const json all = unpacked(bytes);
  Explanation explanation{.causes = causes_of(all["causes"]),
                          .consistent_with = causes_of(all["consistent_with"]),
                          .where = all["where"],
                          .keys = all["keys"],
                          .by_head = map_of(all["by_head"]),
                          .by_column = map_of(all["by_column"])};
  if (all.contains("nearest")) explanation.nearest = causes_of(all["nearest"]).front();
  if (const auto one = all.find("weights"); one != all.end())
    explanation.weights = Weights{(*one)[0], (*one)[1], (*one)[2], (*one)[3], (*one)[4]};
  return explanation;
}

}  // namespace attnfuzz
