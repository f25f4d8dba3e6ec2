// Reads and writes a JSON object from one list of its members.
//
// A type takes part by declaring `void members(Members&, T&)` beside itself. That function names each key
// once, and runs in three modes: to collect the known keys, to read, and to write.
#pragma once

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>

#include "support/field.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz {

class Members {
 public:
  using List = std::function<void(Members&)>;

  /// Throws if the object has a key that neither the list nor `other_keys` names.
  static void read(const Field& object, const List& list, std::vector<std::string_view> other_keys = {}) {
    Members pass;
    pass.keys_ = std::move(other_keys);
    list(pass);
    object.expect_keys(pass.keys_);
    pass.source_ = &object;
    list(pass);
  }

  /// Leaves out the members that have their usual values, unless `with_usual` is set.
  static Json write(const List& list, bool with_usual = false) {
    Json object = Json::object();
    Members pass;
    pass.target_ = &object;
    pass.with_usual_ = with_usual;
    list(pass);
    return object;
  }

  /// A member that may be left out, and then has the value `usual`.
  template <class T>
  void operator()(std::string_view key, T& value, const std::type_identity_t<T>& usual = {}) {
    if (source_ != nullptr) value = usual;
    stated(key, value, with_usual_ || value != usual);
  }
  /// A member that keeps its value if it is left out. It is written if `is_written` is set.
  template <class T>
  void stated(std::string_view key, T& value, bool is_written = true) {
    custom(
        key, [&](const Field& field) { read_value(field, value); },
        [&] { return is_written ? json_value(value) : Json(); });
  }
  template <class T>
  void required(std::string_view key, T& value) {
    if (source_ != nullptr) source_->at(key);
    stated(key, value);
  }
  /// An integer in [low, high]. If `usual` equals `high`, a larger value is clamped instead of refused.
  template <class T>
  void number(std::string_view key, T& value, T usual, std::int64_t low, std::int64_t high) {
    custom(
        key,
        [&](const Field& field) {
          value = static_cast<T>(std::min(field.integer(low, usual == high ? INT64_MAX : high), high));
        },
        [&] { return with_usual_ || value != usual ? Json(value) : Json(); });
  }
  /// An object that holds further members of the same value. It is left out if it would be empty.
  void nested(std::string_view key, const List& list, bool is_required = false) {
    if (is_required && source_ != nullptr) source_->at(key);
    custom(
        key, [&](const Field& field) { read(field, list); },
        [&] {
          Json object = write(list);
          return object.empty() ? Json() : object;
        });
  }
  /// `reader` is called if the key is there. The key is left out if `writer` returns null.
  void custom(
      std::string_view key, const std::function<void(const Field&)>& reader,
      const std::function<Json()>& writer = [] { return Json(); }) {
    if (source_ != nullptr) {
      if (const auto field = source_->find(key)) reader(*field);
    } else if (target_ == nullptr) {
      keys_.push_back(key);
    } else if (Json value = writer(); !value.is_null()) {
      (*target_)[std::string(key)] = std::move(value);
    }
  }

  /// The object that is being read, or null in the other modes.
  const Field* source() const { return source_; }

  template <class T>
  static void read_value(const Field& field, T& value) {
    if constexpr (requires(Members& m) { members(m, value); }) {
      read(field, [&](Members& m) { members(m, value); });
    } else if constexpr (requires { value.has_value(); }) {
      read_value(field, value.emplace());
    } else if constexpr (requires(Members& m) { members(m, value[0]); }) {
      for (std::size_t i = 0; i < field.size(); ++i) read_value(field.at(i), value.emplace_back());
    } else {
      field.read(value);
    }
  }

  /// The value is not changed. It is not const only because one list serves reading too.
  template <class T>
  static Json json_value(T& value) {
    if constexpr (requires(Members& m) { members(m, value); }) {
      return write([&](Members& m) { members(m, value); });
    } else if constexpr (requires { value.has_value(); }) {
      return value ? json_value(*value) : Json();
    } else if constexpr (requires(Members& m) { members(m, value[0]); }) {
      Json list = Json::array();
      for (auto& item : value) list.push_back(json_value(item));
      return list;
    } else {
      return json_of(value);
    }
  }

 private:
  std::vector<std::string_view> keys_;
  const Field* source_ = nullptr;
  Json* target_ = nullptr;
  bool with_usual_ = false;
};

}  // namespace attnfuzz
