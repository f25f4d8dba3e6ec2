#include "driver/shards/record_members.hpp"

#include <fmt/core.h>

#include <charconv>

#include "problem/case_file.hpp"
#include "support/error.hpp"

namespace attnfuzz::driver {
namespace {

/// Writes or reads, so that each type lists its members once.
class MemberStream {
 public:
  MemberStream() = default;
  MemberStream(std::string_view bytes, int version) : reading_(true), version_(version), unread_(bytes) {}

  const std::string& written() const { return written_; }

  template <class... T>
  void operator()(T&... values) {
    (pass(values), ...);
  }

 private:
  template <class T>
  static T number_in(std::string_view text) {
    T value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size()) throw Error("a number is not one");
    return value;
  }

  void pass(std::string& text) {
    if (!reading_) {
      written_.append(std::to_string(text.size())).append(":").append(text);
      return;
    }
    const std::size_t colon = unread_.find(':');
    const auto size = number_in<std::size_t>(unread_.substr(0, colon));
    if (colon == std::string_view::npos || size >= unread_.size() - colon) throw Error("it ends too soon");
    text = unread_.substr(colon + 1, size);
    unread_.remove_prefix(colon + 1 + size);
  }

  std::string exchanged(std::string text) {
    pass(text);
    return text;
  }

  void pass(bool& value) { value = exchanged(value ? "1" : "0") == "1"; }

  template <class T>
    requires std::is_arithmetic_v<T>
  void pass(T& value) {
    value = number_in<T>(exchanged(fmt::format("{}", value)));
  }

  template <NamedEnum E>
  void pass(E& value) {
    const auto named = from_name<E>(exchanged(std::string(name_of(value))));
    if (!named) throw Error("a name is unknown");
    value = *named;
  }

  template <class T>
  void pass(std::vector<T>& list) {
    std::size_t size = list.size();
    pass(size);
    for (std::size_t i = 0; i < size; ++i) pass(reading_ ? list.emplace_back() : list[i]);
  }

  template <class T>
  void pass(std::optional<T>& value) {
    bool present = value.has_value();
    pass(present);
    // Clang refuses emplace() with no argument for a nested class whose members have initialisers.
    if (present) pass(reading_ ? value.emplace(T{}) : *value);
  }

  template <class E>
  void pass(EnumSet<E>& set) {
    std::vector<E> members = set.members();
    pass(members);
    for (const E member : members) set.set(member);
  }

  template <class A, class B>
  void pass(std::pair<A, B>& pair) {
    (*this)(pair.first, pair.second);
  }

  template <class T>
  void pass(std::set<T>& set) {
    std::vector<T> members(set.begin(), set.end());
    pass(members);
    set.insert(members.begin(), members.end());
  }

  void pass(FileChecksums& files) {
    std::vector<std::pair<std::string, std::string>> members(files.begin(), files.end());
    pass(members);
    files.insert(members.begin(), members.end());
  }

  void pass(std::map<Feature, std::int64_t>& counts) {
    Features keys;
    for (const auto& entry : counts) keys.set(entry.first);
    pass(keys);
    for (const Feature feature : keys.members()) pass(counts[feature]);
  }

  void pass(Case& c) {
    const std::string text = exchanged(reading_ ? "" : case_text(c));
    if (reading_) c = parse_case(text);
  }

  // The bindings name every member, so that none can be added and then forgotten here.
  void pass(Departure::Fit& fit) {
    auto& [value, low, high] = fit;
    (*this)(value, low, high);
  }

  void pass(Departure& departure) {
    auto& [name, fit] = departure;
    (*this)(name, fit);
  }

  void pass(Cause& cause) {
    auto& [departures, text] = cause;
    (*this)(departures, text);
  }

  void pass(ErrorMap& map) {
    auto& [lines, cells, across, ratios] = map;
    (*this)(lines, cells, across, ratios);
  }

  void pass(Weights& weights) {
    auto& [row, source, first_key, expected, actual] = weights;
    (*this)(row, source, first_key, expected, actual);
  }

  void pass(Explanation& explanation) {
    auto& [causes, consistent_with, nearest, where, keys, by_head, by_column, weights] = explanation;
    (*this)(causes, consistent_with, nearest, where, keys, by_head, by_column, weights);
  }

  void pass(Failure& failure) {
    auto& [fault, call, detail] = failure;
    (*this)(fault, call, detail);
  }

  void pass(Tally& tally) {
    auto& [judged, not_judged, wrong, worst_ratio, lse_judged, lse_not_judged] = tally;
    (*this)(judged, not_judged, wrong, worst_ratio);
    if (version_ >= 2) (*this)(lse_judged, lse_not_judged);
  }

  void pass(Outcome& outcome) {
    auto& [failure, tally, exercised, compared_calls, sampled, unjudged, unlike_vllm, skipped, warm_ups] =
        outcome;
    (*this)(failure, tally, exercised, compared_calls, sampled, unlike_vllm, skipped);
    if (version_ >= 2) (*this)(unjudged, warm_ups);
  }

  void pass(Finding& finding) {
    auto& [property, failure, smallest, needs, failing_cases, case_index, requests_before, shrink_runs,
           shrink_seconds, shrink_finished, reruns, reproduced, input, bytes_before, contract_hint,
           outside_line, file, replay, script, recorded_call, explanation, passes_without, fails_without] =
        finding;
    (*this)(property, failure, smallest, needs, failing_cases, case_index, requests_before, shrink_runs,
            shrink_seconds, shrink_finished, reruns, reproduced, input, bytes_before, contract_hint,
            outside_line, file, replay, script, recorded_call, explanation, passes_without, fails_without);
  }

  void pass(PropertyCount& count) {
    auto& [name, cases, failed, compared_bitwise] = count;
    (*this)(name, cases, failed, compared_bitwise);
  }

  void pass(KnownCount& count) {
    auto& [reason, matched, failed] = count;
    (*this)(reason, matched, failed);
  }

  void pass(LeftOut& left) {
    auto& [dtypes, head_sizes, page_sizes, features] = left;
    (*this)(dtypes, head_sizes, page_sizes, features);
  }

  void pass(Scope& scope) {
    auto& [tested, untested, excluded] = scope;
    auto& [dtypes, head_sizes, longest_q, longest_kv, largest_batch] = tested;
    auto& [parameters, gradients] = untested;
    auto& [refused, unclaimed, limits] = excluded;
    (*this)(dtypes, head_sizes, longest_q, longest_kv, largest_batch, parameters, gradients, refused,
            unclaimed, limits);
  }

  /// A suite leaves `fuzzing` unset.
  void pass(SubjectResult& result) {
    auto& [subject, device, contract, probed, passed, failed, too_large, sampled, outside, unlike_vllm,
           properties, features, tally, findings, fuzzing, scope, unjudged, why_unjudged, meant_for_others,
           thinned, warm_ups, cut_off, just_outside, outside_findings, excused, excusable, known, remarks,
           trouble, seconds] = result;
    auto& [right, refused, failed_outside] = just_outside;
    (*this)(subject, device, contract, probed, passed, failed, too_large, sampled, outside, unlike_vllm,
            properties, features, tally, findings, right, refused, failed_outside, outside_findings, excused,
            known, remarks, trouble, seconds);
    if (version_ >= 2)
      (*this)(scope, unjudged, why_unjudged, meant_for_others, thinned, warm_ups, cut_off, excusable);
  }

  void pass(SuitePosition& position) {
    auto& [next_case, triage_cost, seconds, failed, earlier] = position;
    (*this)(next_case, triage_cost, seconds, failed, earlier);
  }

  void pass(Setting& setting) { (*this)(setting.name, setting.value); }

  void pass(SubjectRecord& record) {
    auto& [label, file, build, replay_flags, result, position] = record;
    (*this)(label, file, build, replay_flags, result, position);
  }

  void pass(ShardRecord& record) {
    auto& [release, generator_version, command, seed, oracle, shard, shards, settings, subjects, seconds,
           trouble, finished, files, version] = record;
    (*this)(release, generator_version, command, seed, oracle, shard, shards, settings, subjects, seconds,
            trouble, finished);
    if (version_ >= 2) (*this)(files);
    version = version_;
  }

  bool reading_ = false;
  int version_ = kRecordVersion;
  std::string_view unread_;
  std::string written_;
};

/// Version 1 counted the corpus's cases for other subjects together with a gate's own skipped ones.
void migrate_from_version_1(ShardRecord& record) {
  for (SubjectRecord& subject : record.subjects) {
    if (subject.result && record.command == "gate")
      subject.result->meant_for_others = subject.result->outside;
  }
}

}  // namespace

std::string members_of(ShardRecord record) {
  MemberStream stream;
  stream(record);
  return stream.written();
}

ShardRecord record_with(std::string_view members, int version) {
  ShardRecord record;
  MemberStream stream(members, version);
  stream(record);
  if (version == 1) migrate_from_version_1(record);
  return record;
}

}  // namespace attnfuzz::driver
