#include "problem/gate/gate_file.hpp"

#include <fmt/core.h>
#include <toml++/toml.h>

#include <algorithm>
#include <sstream>

#include "support/duration.hpp"
#include "support/error.hpp"
#include "support/text_file.hpp"

namespace attnfuzz {
namespace {

constexpr std::size_t kMostBytes = 1 << 20;

/// Each dot in a key nests a table, and the TOML library recurses into them, so many dots overflow the stack.
void check_depth(std::string_view text) {
  constexpr int kMostDots = 256;
  int line = 1;
  int dots = 0;
  for (const char c : text) {
    dots = c == '\n' || c == ',' ? 0 : dots + (c == '.' ? 1 : 0);
    line += c == '\n' ? 1 : 0;
    if (dots > kMostDots)
      throw Error(fmt::format("line {}: has more than the limit of {} dots", line, kMostDots));
  }
}

/// Converts the TOML to JSON, so that Field can check its keys like those of any other file.
std::string as_json(std::string_view bytes) {
  if (bytes.size() > kMostBytes) throw Error("is larger than the limit of 1 MiB");
  const std::string text = decode_text(bytes);
  check_depth(text);
  try {
    const toml::table table = toml::parse(text);
    std::ostringstream converted;
    converted << toml::json_formatter(table);
    return converted.str();
  } catch (const toml::parse_error& error) {
    throw Error(fmt::format("line {}: not valid TOML: {}", error.source().begin.line, error.description()));
  }
}

/// A single value counts as a list of one, so `[subject]` works like `[[subject]]`, and "x" like ["x"].
std::vector<Field> entries(const Field& parent, const char* key) {
  const auto field = parent.find(key);
  if (!field) return {};
  if (!field->is_array()) return {*field};
  std::vector<Field> all;
  all.reserve(field->size());
  for (std::size_t i = 0; i < field->size(); ++i) all.push_back(field->at(i));
  return all;
}

GateSubject read_subject(const Field& field) {
  field.expect_keys({"name", "contract", "cases", "bind", "set", "backward"});
  GateSubject subject{field.at("name").as<std::string>()};
  if (subject.name.empty()) field.at("name").refuse("is empty");
  field.read("contract", subject.contract);
  field.read("backward", subject.calling.backward);
  if (const auto cases = field.find("cases")) subject.cases = cases->integer(1, kMostCases);
  for (const Field& entry : entries(field, "bind")) subject.calling.bound.push_back(entry.as<std::string>());
  for (const Field& entry : entries(field, "set")) subject.calling.set.push_back(entry.as<std::string>());
  return subject;
}

}  // namespace

GateFile parse_gate_file(std::string_view bytes) { return read_gate(Field(*parse_json(as_json(bytes)), "")); }

GateFile read_gate(const Field& root) {
  if (const auto version = root.find("version"); version && version->integer(1, INT_MAX) > kGateVersion) {
    version->refuse(fmt::format("is {}, but this release reads up to {}; upgrade attnfuzz",
                                version->as<int>(), kGateVersion));
  }
  // Stored gate files may have "generator_version", which has no effect.
  root.expect_keys({"version", "seed", "cases", "jobs", "generator_version", "strict", "corpus", "watchdog",
                    "saved", "subject", "known"});
  GateFile gate;
  if (const auto seed = root.find("seed")) {
    if (seed->text() == "\"random\"")
      seed->refuse("must be a number, so that the file fixes the cases; `gate --seed random` draws one");
    gate.seed = seed->integer(0, INT64_MAX);
  }
  if (const auto cases = root.find("cases")) gate.cases = cases->integer(1, kMostCases);
  if (const auto jobs = root.find("jobs")) gate.jobs = static_cast<int>(jobs->integer(1, 256));
  root.read("strict", gate.strict);
  root.read("corpus", gate.corpus);
  if (const auto watchdog = root.find("watchdog"))
    gate.watchdog_seconds = parse_duration("watchdog", watchdog->as<std::string>());
  for (const Field& path : entries(root, "saved")) gate.saved.push_back(path.as<std::string>());
  const auto is_listed = [&](const std::string& name) {
    return std::any_of(gate.subjects.begin(), gate.subjects.end(),
                       [&](const GateSubject& subject) { return subject.name == name; });
  };
  for (const Field& field : entries(root, "subject")) {
    GateSubject subject = read_subject(field);
    if (is_listed(subject.name)) field.at("name").refuse("is listed twice");
    gate.subjects.push_back(std::move(subject));
  }
  for (const Field& field : entries(root, "known")) {
    const KnownFailure& known = gate.known.emplace_back(read_known_failure(field));
    if (!known.subject.empty() && !is_listed(known.subject))
      field.at("subject").refuse("is not the name of a [[subject]] in this file");
  }
  return gate;
}

}  // namespace attnfuzz
