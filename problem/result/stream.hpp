// Serialises results, for the messages of workers and the records of shards.
//
// Each member is a length, a colon and that many bytes, because a subject's messages need not be UTF-8 and a
// number need not be finite. Enumerators are stored by name.
#pragma once

#include <fmt/format.h>

#include <charconv>

#include "problem/result/result.hpp"
#include "support/error.hpp"

namespace attnfuzz {

/// The version of messages between processes, which are never stored and so carry every member.
inline constexpr int kMessageVersion = INT32_MAX;

/// Either writes or reads, so that each type lists its members once, in an overload of stream_members().
class MemberStream {
 public:
  explicit MemberStream(int version) : version_(version) {}
  MemberStream(std::string_view bytes, int version) : reading_(true), version_(version), unread_(bytes) {}

  const std::string& written() const { return written_; }
  int version() const { return version_; }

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

  template <class Key, class Value>
  void pass(std::map<Key, Value>& map) {
    std::vector<std::pair<Key, Value>> entries(map.begin(), map.end());
    pass(entries);
    map.insert(entries.begin(), entries.end());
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

  template <class T>
    requires requires(MemberStream& stream, T& value) { stream_members(stream, value); }
  void pass(T& value) {
    stream_members(*this, value);
  }

  bool reading_ = false;
  int version_;
  std::string_view unread_;
  std::string written_;
};

template <class T>
std::string encode(T value, int version = kMessageVersion) {
  MemberStream stream(version);
  stream(value);
  return stream.written();
}

/// Throws an Error if the bytes are not those of a T.
template <class T>
T decode(std::string_view bytes, int version = kMessageVersion) {
  T value{};
  MemberStream(bytes, version)(value);
  return value;
}

/// Streams all members of a type in order. The binding makes it a compile error to leave one out.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a type and names.
#define ATTNFUZZ_STREAMED(Type, ...)                              \
  inline void stream_members(MemberStream& stream, Type& whole) { \
    auto& [__VA_ARGS__] = whole;                                  \
    stream(__VA_ARGS__);                                          \
  }
// NOLINTEND(bugprone-macro-parentheses)

ATTNFUZZ_STREAMED(Departure::Fit, value, low, high)
ATTNFUZZ_STREAMED(Departure, name, fit)
ATTNFUZZ_STREAMED(Cause, departures, text)
ATTNFUZZ_STREAMED(ErrorMap, lines, cells, across, ratios)
ATTNFUZZ_STREAMED(Weights, row, source, first_key, expected, actual)
ATTNFUZZ_STREAMED(ExpectedValue, tensor, index, exact, bound)
ATTNFUZZ_STREAMED(Untested, parameters, gradients)

inline void stream_members(MemberStream& stream, Explanation& explanation) {
  auto& [causes, consistent_with, nearest, is_refuted, where, keys, by_head, by_column, weights] =
      explanation;
  stream(causes, consistent_with, nearest, where, keys, by_head, by_column, weights);
  if (stream.version() >= 3) stream(is_refuted);
}

inline void stream_members(MemberStream& stream, Failure& failure) {
  auto& [fault, call, detail, expected] = failure;
  stream(fault, call, detail);
  // A record has no need of this, because a finding's script is saved beside it.
  if (stream.version() == kMessageVersion) stream(expected);
}

inline void stream_members(MemberStream& stream, Tally& tally) {
  auto& [judged, not_judged, wrong, worst_ratio, lse_judged, lse_not_judged, by_statistics] = tally;
  stream(judged, not_judged, wrong, worst_ratio);
  if (stream.version() >= 2) stream(lse_judged, lse_not_judged);
  if (stream.version() >= 4) stream(by_statistics);
}

inline void stream_members(MemberStream& stream, Outcome& outcome) {
  auto& [failure, tally, exercised, compared_calls, sampled, unjudged, unlike_vllm, skipped, warm_ups] =
      outcome;
  stream(failure, tally, exercised, compared_calls, sampled, unlike_vllm, skipped);
  if (stream.version() >= 2) stream(unjudged, warm_ups);
}

}  // namespace attnfuzz
