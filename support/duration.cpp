#include "support/duration.hpp"

#include <fmt/core.h>

#include <charconv>
#include <utility>

#include "support/error.hpp"

namespace attnfuzz {

double parse_duration(const char* name, const std::string& text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const std::string_view suffix(end + (*end == ' ' ? 1 : 0));
  for (const auto& [unit, seconds] :
       {std::pair{"", 1.0}, {"ms", 0.001}, {"s", 1.0}, {"m", 60.0}, {"min", 60.0}, {"h", 3600.0}}) {
    if (error == std::errc() && suffix == unit && value > 0 && value * seconds < 1e9) return value * seconds;
  }
  throw Error(fmt::format("{} must be a time such as 30s, 10m or 2h, not \"{}\"", name, text));
}

}  // namespace attnfuzz
