#include "report/json.hpp"

#include <cmath>

#include "report/explanation.hpp"
#include "report/scope.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz::report {
namespace {

double milliseconds_only(double seconds) { return std::round(seconds * 1000) / 1000; }

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

/// JSON has no infinity and no NaN.
Json finite_or_null(double number) { return std::isfinite(number) ? Json(number) : Json(); }

Json list_json(const auto& items, auto convert) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

Json cause_json(const Cause& cause) {
  Json departures = Json::array();
  for (const auto& [name, fit] : cause.departures) {
    departures.push_back({{"name", name}});
    if (fit)
      departures.back().update(
          {{"value", fit->value}, {"low", finite_or_null(fit->low)}, {"high", finite_or_null(fit->high)}});
  }
  return {{"text", cause.text}, {"departures", departures}};
}

Json map_json(const ErrorMap& map) {
  Json lines = Json::object();
  for (std::size_t line = 0; line < map.lines.size(); ++line)
    lines[map.lines[line]] = map_line(map, line, map.cells.size());
  return {{"across", map.across}, {"lines", lines}};
}

Json weights_json(const Weights& weights) {
  const auto number = [](float weight) { return std::isfinite(weight) ? json_of(weight) : Json(); };
  const bool known = !weights.actual.empty();
  return {{"row", weights.row},
          {"first_key", weights.first_key},
          {"expected", list_json(weights.expected, number)},
          {"actual", known ? list_json(weights.actual, number) : Json()},
          {"source", known ? json_of(weights.source) : Json()}};
}

Json explanation_json(const Explanation& explanation) {
  return {{"causes", list_json(explanation.causes, cause_json)},
          {"consistent_with", list_json(explanation.consistent_with, cause_json)},
          {"nearest", explanation.nearest ? cause_json(*explanation.nearest) : Json()},
          {"keys", explanation.keys},
          {"where", explanation.where},
          {"by_head", map_json(explanation.by_head)},
          {"by_column", map_json(explanation.by_column)},
          {"weights", explanation.weights ? weights_json(*explanation.weights) : Json()}};
}

Json boundary_json(const Boundary& boundary) {
  return {{"dimension", boundary.dimension},
          {"fails", boundary.fails},
          {"passes", boundary.passes},
          {"text", text_or_null(boundary.text)}};
}

Json finding_json(const Finding& finding) {
  return {{"property", finding.property},
          {"fault", json_of(finding.failure.fault)},
          {"call", finding.failure.call},
          {"detail", finding.failure.detail},
          {"needs", json_of(finding.needs)},
          {"passes_without", json_of(finding.passes_without)},
          {"fails_without", json_of(finding.fails_without)},
          {"boundaries", list_json(finding.boundaries, boundary_json)},
          {"refuting_case", finding.refuting ? Json::parse(case_text(*finding.refuting)) : Json()},
          {"refuting_file", text_or_null(finding.refuting_file)},
          {"explanation", finding.explanation ? explanation_json(*finding.explanation) : Json()},
          {"failing_cases", finding.failing_cases},
          {"case_index", finding.case_index < 0 ? Json() : Json(finding.case_index)},
          {"shrink",
           {{"requests_before", finding.requests_before},
            {"runs", finding.shrink_runs},
            {"seconds", milliseconds_only(finding.shrink_seconds)},
            {"finished", finding.shrink_finished}}},
          {"reruns", finding.reruns},
          {"reproduced", finding.reproduced},
          {"contract_hint", text_or_null(finding.contract_hint)},
          {"file", text_or_null(finding.file)},
          {"replay", text_or_null(finding.replay)},
          {"script", text_or_null(finding.script)},
          {"recorded_call", text_or_null(finding.recorded_call)},
          {"input", text_or_null(finding.input)},
          {"case", finding.smallest.empty() ? Json() : Json::parse(case_text(finding.smallest))}};
}

Json fuzzing_json(const Fuzzing& fuzzing) {
  return {{"jobs", fuzzing.jobs},
          {"executions", fuzzing.executions},
          {"reached", fuzzing.reached},
          {"seconds", milliseconds_only(fuzzing.seconds)},
          {"cpu_seconds", milliseconds_only(fuzzing.cpu_seconds)},
          {"kept", fuzzing.kept}};
}

Json subject_json(const SubjectResult& result) {
  Json properties = Json::object();
  for (const PropertyCount& count : result.properties) {
    properties[count.name] = {
        {"cases", count.cases}, {"failed", count.failed}, {"compared_bitwise", count.compared_bitwise}};
  }
  Json features = Json::object();
  for (const auto& [feature, count] : result.features) features[std::string(name_of(feature))] = count;
  Json known = Json::array();
  for (const KnownCount& count : result.known)
    known.push_back({{"reason", count.reason}, {"matched", count.matched}, {"failed", count.failed}});
  const OutsideCounts& apart = result.just_outside;
  const Tally& tally = result.tally;
  return {{"subject", result.subject},
          {"device", result.device},
          {"status", json_of(status_of(result))},
          {"trouble", text_or_null(trouble_of(result))},
          {"scope", scope_json(result)},
          {"cases",
           {{"passed", result.passed},
            {"failed", result.failed},
            {"known_failures", result.excused},
            {"not_judged", result.unjudged},
            {"thinned", result.thinned},
            {"warm_ups", result.warm_ups},
            {"too_large", result.too_large},
            {"outside_contract", result.outside},
            {"sampled", result.sampled},
            {"unlike_vllm", result.unlike_vllm}}},
          {"elements",
           {{"judged", tally.judged},
            {"not_judged", tally.not_judged},
            {"lse_judged", tally.lse_judged},
            {"lse_not_judged", tally.lse_not_judged},
            {"wrong", tally.wrong},
            {"worst_ratio", tally.worst_ratio}}},
          {"properties", properties},
          {"features", features},
          {"findings", list_json(result.findings, finding_json)},
          {"known", known},
          {"just_outside",
           {{"right", apart.right},
            {"refused", apart.refused},
            {"failed", apart.failed},
            {"findings", list_json(result.outside_findings, finding_json)}}},
          {"fuzzing", result.fuzzing ? fuzzing_json(*result.fuzzing) : Json()},
          {"remarks", result.remarks},
          {"contract", result.contract.empty() ? Json() : Json::parse(result.contract)},
          {"probed", result.probed},
          {"seconds", milliseconds_only(result.seconds)}};
}

}  // namespace

std::string result_json(const Result& result) {
  return pretty({{"format", "attnfuzz-result"},
                 {"version", kResultVersion},
                 {"attnfuzz", ATTNFUZZ_VERSION},
                 {"command", result.command},
                 {"status", json_of(status_of(result))},
                 {"trouble", text_or_null(result.trouble)},
                 {"seed", result.seed},
                 {"generator_version", result.generator_version},
                 {"oracle", result.oracle},
                 {"shard", {{"index", result.shard}, {"of", result.shards}}},
                 {"merged_shards", result.merged_shards > 0 ? Json(result.merged_shards) : Json()},
                 {"seconds", milliseconds_only(result.seconds)},
                 {"subjects", list_json(result.subjects, subject_json)}});
}

}  // namespace attnfuzz::report
