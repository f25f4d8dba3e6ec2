#include "support/field.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cfloat>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>
#include <utility>

#include "support/error.hpp"
#include "support/text_file.hpp"

namespace attnfuzz {
namespace {

using nlohmann::json;

constexpr std::size_t kLongestQuote = 60;

std::string quoted(const json& value) {
  if (value.is_structured()) return value.is_object() ? "an object" : "a list";
  const std::string text = value.dump(-1, ' ', true, json::error_handler_t::replace);
  return text.size() > kLongestQuote ? text.substr(0, kLongestQuote) + "..." : text;
}

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 0; j < b.size(); ++j) {
      const std::size_t cost = std::min({row[j] + 1, row[j + 1] + 1, diagonal + (letter == b[j] ? 0 : 1)});
      diagonal = std::exchange(row[j + 1], cost);
    }
  }
  return row.back();
}

/// Reads a quoted number or boolean, such as "16" or "True", as if it had no quotes.
json unquoted(const json& value) {
  if (!value.is_string()) return value.is_structured() ? json() : value;
  const auto& text = value.get_ref<const std::string&>();
  return text.size() > kLongestQuote ? json() : json::parse(lower_case(text), nullptr, false);
}

/// Replaces each trailing comma with a space, so that errors keep their line and column numbers.
void blank_trailing_commas(std::string& text) {
  std::size_t comma = std::string::npos;
  char previous = '[';
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (text.compare(i, 2, "//") == 0 || text.compare(i, 2, "/*") == 0) {
      const bool block = text[i + 1] == '*';
      i = block ? text.find("*/", i + 2) : text.find_first_of("\r\n", i);
      if (i == std::string::npos) return;
      if (block) ++i;
    } else if (std::isspace(static_cast<unsigned char>(c)) == 0) {
      if ((c == ']' || c == '}') && comma != std::string::npos) text[comma] = ' ';
      comma = c == ',' && previous != '[' && previous != '{' ? i : std::string::npos;
      previous = c;
      if (c != '"') continue;
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
    }
  }
}

/// Rejects two things that the JSON library accepts: a repeated key, whose last value would silently win, and
/// nesting deeper than any of our formats.
class StructureCheck final : public json::json_sax_t {
 public:
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second)
      throw Error(fmt::format("the key {} appears twice in one object", quoted(json(name))));
    return true;
  }
  bool parse_error(std::size_t /*at*/, const std::string& /*token*/, const json::exception& error) override {
    const std::string_view message = error.what();
    throw Error(fmt::format("not valid JSON: {}", message.substr(message.find("] ") + 2, 300)));
  }

 private:
  bool enter() {
    constexpr std::size_t kDepth = 32;
    if (keys_.size() == kDepth) throw Error(fmt::format("nested deeper than the limit of {} levels", kDepth));
    keys_.emplace_back();
    return true;
  }
  bool leave() {
    keys_.pop_back();
    return true;
  }

  std::vector<std::set<std::string>> keys_;
};

}  // namespace

std::shared_ptr<const json> parse_json(std::string_view bytes) {
  std::string text = decode_text(bytes);
  if (text.find_first_not_of(" \t\r\n") == std::string::npos) throw Error("is empty");
  blank_trailing_commas(text);
  StructureCheck check;
  json::sax_parse(text, &check, json::input_format_t::json, true, true);
  return std::make_shared<const json>(json::parse(text, nullptr, true, true));
}

void Field::refuse(const std::string& why) const { throw Error(path_.empty() ? why : path_ + ": " + why); }

void Field::refuse_kind(const char* wanted) const {
  refuse(fmt::format("must be {}, not {}", wanted, quoted(*value_)));
}

bool Field::is_object() const { return value_->is_object(); }
bool Field::is_array() const { return value_->is_array(); }
std::string Field::text() const { return value_->dump(); }

void Field::expect_keys(const std::vector<std::string_view>& keys) const {
  if (!is_object()) refuse_kind("an object");
  for (auto member = value_->begin(); member != value_->end(); ++member) {
    if (std::find(keys.begin(), keys.end(), member.key()) != keys.end()) continue;
    const std::string key = lower_case(member.key().substr(0, kLongestQuote));
    const auto nearest = std::min_element(keys.begin(), keys.end(), [&](auto a, auto b) {
      return edit_distance(key, a) < edit_distance(key, b);
    });
    const std::string hint = edit_distance(key, *nearest) <= 2
                                 ? fmt::format("did you mean \"{}\"?", *nearest)
                                 : fmt::format("known: {}", fmt::join(keys, ", "));
    refuse(fmt::format("unknown key {}; {}", quoted(json(member.key())), hint));
  }
}

std::vector<std::string> Field::keys() const {
  if (!is_object()) refuse_kind("an object");
  std::vector<std::string> found;
  for (auto member = value_->begin(); member != value_->end(); ++member) found.push_back(member.key());
  return found;
}

std::optional<Field> Field::find(std::string_view key) const {
  if (!is_object()) refuse_kind("an object");
  const auto member = value_->find(key);
  if (member == value_->end() || member->is_null()) return std::nullopt;
  return Field(*member, path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key));
}

Field Field::at(std::string_view key) const {
  if (auto member = find(key)) return *std::move(member);
  refuse(fmt::format("\"{}\" is missing", key));
}

std::size_t Field::size() const {
  if (!is_array()) refuse_kind("a list");
  return value_->size();
}

Field Field::at(std::size_t index) const { return {value_->at(index), fmt::format("{}[{}]", path_, index)}; }

std::int64_t Field::integer(std::int64_t low, std::int64_t high) const {
  const json number = unquoted(*value_);
  if (!number.is_number()) refuse_kind("a whole number");
  const auto approximate = number.get<double>();
  if (approximate != std::floor(approximate)) refuse_kind("a whole number");
  if (std::abs(approximate) < 0x1p63) {
    const auto whole = number.get<std::int64_t>();
    if (whole >= low && whole <= high) return whole;
  }
  refuse(fmt::format("is {}, but must be from {} to {}", quoted(*value_), low, high));
}

std::size_t Field::choice(std::span<const char* const> names) const {
  std::string text = value_->is_string() ? lower_case(value_->get<std::string>()) : quoted(*value_);
  text.erase(text.find_last_not_of(' ') + 1).erase(0, text.find_first_not_of(' '));
  const auto found =
      std::find_if(names.begin(), names.end(), [&](const char* name) { return lower_case(name) == text; });
  if (found == names.end())
    refuse(fmt::format("is {}, but must be one of: {}", quoted(*value_), fmt::join(names, ", ")));
  return found - names.begin();
}

void Field::read(bool& target) const {
  const json truth = unquoted(*value_);
  if (truth != true && truth != false && truth != 0 && truth != 1) refuse_kind("true or false");
  if (truth.is_discarded()) refuse_kind("true or false");
  target = truth == true || truth == 1;
}

void Field::read(float& target) const {
  const json number = unquoted(*value_);
  if (!number.is_number()) refuse_kind("a number");
  // The limit is half a step above FLT_MAX, so that the shortest decimal form of FLT_MAX still reads back.
  if (!(std::abs(number.get<double>()) < 0x1.ffffffp127)) refuse_kind("a number that fp32 holds");
  target = static_cast<float>(std::clamp<double>(number.get<double>(), -FLT_MAX, FLT_MAX));
}

void Field::read(std::string& target) const {
  if (!value_->is_string()) refuse_kind("text in quotes");
  target = value_->get<std::string>();
}

}  // namespace attnfuzz
