#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace attnfuzz {

inline std::string with_commas(std::int64_t number) {
  std::string digits = std::to_string(number);
  for (auto at = std::ssize(digits) - 3; at > (number < 0 ? 1 : 0); at -= 3) digits.insert(at, ",");
  return digits;
}

/// Such as "1 request" or "1,024 cases".
inline std::string counted(std::int64_t count, std::string_view noun) {
  return with_commas(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

}  // namespace attnfuzz
