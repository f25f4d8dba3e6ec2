#include "harness/protocol.hpp"

#include <nlohmann/json.hpp>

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

}  // namespace

std::string encode(const std::vector<Listing>& listings) {
  json list = json::array();
  for (const Listing& one : listings)
    list.push_back(json::array({one.name, one.summary, one.device, one.contract, one.amendable}));
  return packed(list);
}

std::vector<Listing> decode_listings(std::string_view bytes) {
  std::vector<Listing> listings;
  for (const json& one : unpacked(bytes)) listings.push_back({one[0], one[1], one[2], one[3], one[4]});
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
  json all{{"tally", json::array({tally.judged, tally.not_judged, tally.wrong, tally.worst_ratio})},
           {"exercised", outcome.exercised.members()},
           {"compared_calls", outcome.compared_calls},
           {"sampled", outcome.sampled},
           {"skipped", outcome.skipped},
           {"unlike_vllm", outcome.unlike_vllm}};
  if (const auto& failure = outcome.failure)
    all["failure"] = json::array({failure->fault, failure->call, failure->detail});
  return packed(all);
}

Outcome decode_outcome(std::string_view bytes) {
  const json all = unpacked(bytes);
  const json& tally = all["tally"];
  Outcome outcome{.tally = {tally[0], tally[1], tally[2], tally[3]},
                  .compared_calls = all["compared_calls"],
                  .sampled = all["sampled"],
                  .unlike_vllm = all["unlike_vllm"]};
  outcome.skipped = all["skipped"];
  for (const json& feature : all["exercised"]) outcome.exercised.set(feature);
  if (const auto failure = all.find("failure"); failure != all.end())
    outcome.failure = Failure{(*failure)[0], (*failure)[1], (*failure)[2]};
  return outcome;
}

}  // namespace attnfuzz
