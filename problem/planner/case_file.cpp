#include "problem/planner/case_file.hpp"

namespace attnfuzz {
namespace {

SplitRequest read_split_request(const Field& field) {
  field.expect_keys({"scheduled", "computed", "prompt"});
  SplitRequest request;
  field.at("scheduled").read(request.scheduled);
  field.read("computed", request.computed);
  // Unless told otherwise, a request with context has finished its prompt, and one without brings all of it.
  request.prompt = request.computed > 0 ? request.computed : request.scheduled;
  field.read("prompt", request.prompt);
  return request;
}

}  // namespace

SplitCase read_split(const Field& field) {
  field.expect_keys(
      {"threshold", "uniform", "short_extends_as_decodes", "reorder", "requests", "padding_tokens", "cuts"});
  SplitCase c;
  field.at("threshold").read(c.threshold);
  field.read("uniform", c.uniform);
  field.read("short_extends_as_decodes", c.short_extends_as_decodes);
  field.read("reorder", c.reorder);
  const Field requests = field.at("requests");
  for (std::size_t i = 0; i < requests.size(); ++i) c.requests.push_back(read_split_request(requests.at(i)));
  field.read("padding_tokens", c.padding_tokens);
  field.read("cuts", c.cuts);
  validate(c, field.path());
  return c;
}

Json split_json(const SplitCase& c) {
  Json object = {{"threshold", c.threshold}};
  put(object, "uniform", c.uniform);
  put(object, "short_extends_as_decodes", c.short_extends_as_decodes, true);
  put(object, "reorder", c.reorder);
  Json requests = Json::array();
  for (const SplitRequest& r : c.requests)
    requests.push_back({{"scheduled", r.scheduled}, {"computed", r.computed}, {"prompt", r.prompt}});
  object["requests"] = std::move(requests);
  put(object, "padding_tokens", c.padding_tokens);
  put(object, "cuts", c.cuts);
  return object;
}

}  // namespace attnfuzz
