// Writes JSON for people to read.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "support/enums.hpp"

namespace attnfuzz {

using Json = nlohmann::ordered_json;

/// Uses the fewest digits that read back as the same float.
Json json_of(float value);

template <class T>
  requires std::is_integral_v<T> || std::is_same_v<T, std::string>
Json json_of(const T& value) {
  return value;
}

template <NamedEnum E>
Json json_of(E value) {
  return name_of(value);
}

template <class T>
Json json_of(const std::vector<T>& values) {
  Json list = Json::array();
  for (const T& value : values) list.push_back(json_of(value));
  return list;
}

template <NamedEnum E>
Json json_of(EnumSet<E> set) {
  return json_of(set.members());
}

/// Indents the value, but keeps on one line whatever fits there. Bytes that are not UTF-8 are replaced.
std::string pretty(const Json& value);

}  // namespace attnfuzz
