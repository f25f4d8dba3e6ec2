#include "report/json.hpp"

#include <cmath>

#include "problem/case_file.hpp"
#include "problem/json_writer.hpp"

namespace attnfuzz::report {
namespace {

double milliseconds_only(double seconds) { return std::round(seconds * 1000) / 1000; }

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json finding_json(const Finding& finding) {
  return {{"property", finding.property},
          {"fault", json_of(finding.failure.fault)},
          {"call", finding.failure.call},
          {"detail", finding.failure.detail},
          {"needs", json_of(finding.needs)},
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
          {"case", finding.smallest == Case{} ? Json() : Json::parse(case_text(finding.smallest))}};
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
  Json findings = Json::array();
  for (const Finding& finding : result.findings) findings.push_back(finding_json(finding));
  Json outside_findings = Json::array();
  for (const Finding& finding : result.outside_findings) outside_findings.push_back(finding_json(finding));
  Json known = Json::array();
  for (const KnownCount& count : result.known)
    known.push_back({{"reason", count.reason}, {"matched", count.matched}, {"failed", count.failed}});
  const OutsideCounts& apart = result.just_outside;
  const Tally& tally = result.tally;
  return {{"subject", result.subject},
          {"device", result.device},
          {"status", json_of(status_of(result))},
          {"trouble", text_or_null(result.trouble)},
          {"cases",
           {{"passed", result.passed},
            {"failed", result.failed},
            {"known_failures", result.excused},
            {"too_large", result.too_large},
            {"outside_contract", result.outside},
            {"sampled", result.sampled},
            {"unlike_vllm", result.unlike_vllm}}},
          {"elements",
           {{"judged", tally.judged},
            {"not_judged", tally.not_judged},
            {"wrong", tally.wrong},
            {"worst_ratio", tally.worst_ratio}}},
          {"properties", properties},
          {"features", features},
          {"findings", findings},
          {"known", known},
          {"just_outside",
           {{"right", apart.right},
            {"refused", apart.refused},
            {"failed", apart.failed},
            {"findings", outside_findings}}},
          {"fuzzing", result.fuzzing ? fuzzing_json(*result.fuzzing) : Json()},
          {"remarks", result.remarks},
          {"contract", result.contract.empty() ? Json() : Json::parse(result.contract)},
          {"probed", result.probed},
          {"seconds", milliseconds_only(result.seconds)}};
}

}  // namespace

std::string result_json(const Result& result) {
  Json subjects = Json::array();
  for (const SubjectResult& subject : result.subjects) subjects.push_back(subject_json(subject));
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
                 {"seconds", milliseconds_only(result.seconds)},
                 {"subjects", subjects}});
}

}  // namespace attnfuzz::report
