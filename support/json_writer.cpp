#include "support/json_writer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

namespace attnfuzz {
namespace {

constexpr std::size_t kLineWidth = 110;

std::string scalar_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string label(const Json& parent, const Json::const_iterator& member) {
  return parent.is_object() ? scalar_text(member.key()) + ": " : "";
}

/// Gives up, with a partial result, once `text` is longer than `limit`.
void write_on_one_line(const Json& value, std::size_t limit, std::string& text) {
  if (!value.is_structured()) {
    text += scalar_text(value);
    return;
  }
  text += value.is_object() ? '{' : '[';
  for (auto member = value.begin(); member != value.end() && text.size() <= limit; ++member) {
    text += (member == value.begin() ? "" : ", ") + label(value, member);
    write_on_one_line(*member, limit, text);
  }
  text += value.is_object() ? '}' : ']';
}

void write(const Json& value, std::size_t indent, std::string& text) {
  const std::size_t start = text.size();
  const bool plain_list = value.is_array() && std::all_of(value.begin(), value.end(), [](const Json& member) {
                            return member.is_number();
                          });
  const std::size_t line_start = text.rfind('\n') + 1;
  const std::size_t limit =
      plain_list || !value.is_structured() ? std::string::npos : line_start + kLineWidth;
  write_on_one_line(value, limit, text);
  if (text.size() <= limit && indent > 0) return;

  text.resize(start);
  text += value.is_object() ? '{' : '[';
  for (auto member = value.begin(); member != value.end(); ++member) {
    text += (member == value.begin() ? "\n" : ",\n") + std::string(indent + 2, ' ') + label(value, member);
    write(*member, indent + 2, text);
  }
  text += '\n' + std::string(indent, ' ') + (value.is_object() ? '}' : ']');
}

}  // namespace

Json json_of(float value) {
  const std::string digits = fmt::format("{}", value);
  double shortest = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), shortest);
  // Readers round to double and then to float. That changes a few floats, so those get all their digits.
  return static_cast<float>(shortest) == value ? shortest : static_cast<double>(value);
}

std::string pretty(const Json& value) {
  std::string text;
  write(value, 0, text);
  return text + '\n';
}

}  // namespace attnfuzz
