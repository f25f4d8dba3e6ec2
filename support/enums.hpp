// Names and sets for enumerations.
//
// An enumeration numbered from 0 takes part by declaring `constexpr auto names(E)` beside it, which returns
// the spelling of each value in files and reports.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace attnfuzz {

template <class E>
concept NamedEnum = std::is_enum_v<E> && requires { names(E{}); };

template <NamedEnum E>
constexpr std::string_view name_of(E value) {
  return names(E{}).at(static_cast<std::size_t>(value));
}

template <NamedEnum E>
consteval auto every() {
  std::array<E, names(E{}).size()> values{};
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<E>(i);
  return values;
}

template <NamedEnum E>
constexpr std::optional<E> from_name(std::string_view name) {
  for (const E value : every<E>()) {
    if (name_of(value) == name) return value;
  }
  return std::nullopt;
}

template <NamedEnum E>
class EnumSet {
 public:
  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<E> values) {
    for (const E value : values) set(value);
  }

  template <class Predicate>
  static constexpr EnumSet where(Predicate holds) {
    EnumSet result;
    for (const E value : every<E>()) result.set(value, holds(value));
    return result;
  }

  constexpr bool has(E value) const { return (words_[word(value)] & bit(value)) != 0; }
  constexpr bool has_all(EnumSet other) const { return (other - *this).empty(); }
  constexpr bool empty() const { return *this == EnumSet{}; }
  constexpr void set(E value, bool on = true) {
    std::uint64_t& bits = words_[word(value)];
    bits = on ? bits | bit(value) : bits & ~bit(value);
  }

  std::vector<E> members() const {
    std::vector<E> found;
    for (const E value : every<E>()) {
      if (has(value)) found.push_back(value);
    }
    return found;
  }

  /// The members' names, separated by commas.
  std::string text() const {
    std::string joined;
    for (const E value : members()) joined.append(joined.empty() ? "" : ", ").append(name_of(value));
    return joined;
  }

  friend constexpr EnumSet operator|(EnumSet a, EnumSet b) {
    for (std::size_t i = 0; i < kWords; ++i) a.words_[i] |= b.words_[i];
    return a;
  }
  friend constexpr EnumSet operator-(EnumSet a, EnumSet b) {
    for (std::size_t i = 0; i < kWords; ++i) a.words_[i] &= ~b.words_[i];
    return a;
  }
  friend constexpr EnumSet operator&(EnumSet a, EnumSet b) { return a - (a - b); }
  friend constexpr bool operator==(const EnumSet&, const EnumSet&) = default;

 private:
  static constexpr std::size_t kWords = (names(E{}).size() + 63) / 64;
  static constexpr std::size_t word(E value) {
    return kWords == 1 ? 0 : static_cast<std::size_t>(value) / 64;
  }
  static constexpr std::uint64_t bit(E value) {
    return std::uint64_t{1} << (static_cast<unsigned>(value) % 64);
  }

  std::uint64_t words_[kWords] = {};
};

}  // namespace attnfuzz
