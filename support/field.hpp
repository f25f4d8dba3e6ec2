// Reads a JSON document so that every error names the field that it is about.
#pragma once

#include <climits>
#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/enums.hpp"

namespace attnfuzz {

/// A value and its path. Each accessor throws an Error that starts with the path if the value is of another
/// kind. A Field must not outlive the document it came from.
class Field {
 public:
  Field(const nlohmann::json& value, std::string path) : value_(&value), path_(std::move(path)) {}

  const std::string& path() const { return path_; }
  [[noreturn]] void refuse(const std::string& why) const;

  bool is_object() const;
  bool is_array() const;
  std::string text() const;

  /// Throws if the object has a key that is not in `keys`, and suggests the nearest known one.
  void expect_keys(const std::vector<std::string_view>& keys) const;
  /// A member that is null counts as absent.
  std::optional<Field> find(std::string_view key) const;
  Field at(std::string_view key) const;
  std::vector<std::string> keys() const;

  std::size_t size() const;
  Field at(std::size_t index) const;

  std::int64_t integer(std::int64_t low, std::int64_t high) const;
  /// The index of the value among `names`, in any letter case.
  std::size_t choice(std::span<const char* const> names) const;

  void read(bool& target) const;
  void read(float& target) const;
  void read(std::string& target) const;
  void read(int& target) const { target = static_cast<int>(integer(INT_MIN, INT_MAX)); }
  void read(std::uint32_t& target) const { target = static_cast<std::uint32_t>(integer(0, UINT32_MAX)); }
  void read(std::int64_t& target) const { target = integer(INT64_MIN, INT64_MAX); }
  template <NamedEnum E>
  void read(E& target) const {
    target = static_cast<E>(choice(names(E{})));
  }
  template <class T>
  void read(std::optional<T>& target) const {
    read(target.emplace());
  }
  template <class T>
  void read(std::vector<T>& target) const {
    target.resize(size());
    for (std::size_t i = 0; i < target.size(); ++i) at(i).read(target[i]);
  }
  template <NamedEnum E>
  void read(EnumSet<E>& target) const {
    target = {};
    for (const E member : as<std::vector<E>>()) target.set(member);
  }

  template <class T>
  T as() const {
    T value{};
    read(value);
    return value;
  }

  /// Leaves `target` alone if the member is absent.
  template <class T>
  void read(std::string_view key, T& target) const {
    if (const auto member = find(key)) member->read(target);
  }

 private:
  [[noreturn]] void refuse_kind(const char* wanted) const;

  const nlohmann::json* value_;
  std::string path_;
};

/// Parses JSON that may have comments and trailing commas. Throws an Error that gives the line of a syntax
/// error, or names a key that appears twice.
std::shared_ptr<const nlohmann::json> parse_json(std::string_view bytes);

}  // namespace attnfuzz
