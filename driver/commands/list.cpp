#include <fmt/core.h>

#include "driver/subjects/python_subjects.hpp"
#include "driver/subjects/shown_contract.hpp"
#include "fuzz/catalogue.hpp"
#include "properties/case_source.hpp"
#include "properties/operations.hpp"
#include "report/text.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz::driver {
namespace {

Json entry(const std::string& name, const std::string& summary) {
  return {{"name", name}, {"summary", summary}};
}

void print_section(const char* title, const Json& entries, bool with_contracts = false) {
  fmt::print("{}\n", title);
  for (const Json& one : entries) {
    const std::string device =
        one.contains("device") ? fmt::format("{:<6}", one["device"].get<std::string>()) : "";
    fmt::print("  {:<22} {}{}\n", report::printable(one["name"].get<std::string>()), device,
               report::printable(one["summary"].get<std::string>()));
    if (with_contracts) fmt::print("{}", pretty(one["contract"]));
  }
}

}  // namespace

int list(const Options& options) {
  Json subjects = Json::array();
  const FoundSubjects found = find_subjects(options, Use::describe);
  for (const Subject& subject : found.subjects) {
    Json& one = subjects.emplace_back(entry(subject.label, subject.summary));
    one["device"] = json_of(subject.device);
    one["contract"] = Json::parse(contract_text(shown_contract(options, found, subject)));
  }
  Json ready = Json::array();
  for (const ReadySubject& subject : kReadySubjects) ready.push_back(entry(subject.name, subject.summary));
  Json properties = Json::array();
  for (const Property& property : all_properties())
    properties.push_back(entry(property.name, property.summary));
  properties.push_back(entry(kMemoryProperty, kMemorySummary));
  Json targets = Json::array();
  for (const fuzz::TargetInfo& target : fuzz::kTargets) targets.push_back(entry(target.name, target.summary));

  if (options.json) {
    fmt::print("{}", pretty({{"subjects", subjects},
                             {"ready_subjects", ready},
                             {"properties", properties},
                             {"fuzz_targets", targets}}));
    return 0;
  }
  print_section("Subjects", subjects, !options.subjects.empty());
  if (!options.subjects.empty()) return 0;
  print_section("\nReady subjects, which need their library in Python", ready);
  print_section("\nProperties", properties);
  print_section("\nFuzz targets", targets);
  return 0;
}

}  // namespace attnfuzz::driver
