#include "fuzz/json_mutator.hpp"

#include <algorithm>

namespace attnfuzz::fuzz {
namespace {

constexpr std::string_view kSpace = " \t\r\n";

/// A member of an object or an element of an array, without commas. An element's value starts at `begin`.
struct Item {
  std::size_t begin;
  std::size_t value;
  std::size_t end;

  std::string_view key_in(std::string_view text) const { return text.substr(begin, value - begin); }
  std::string_view value_in(std::string_view text) const { return text.substr(value, end - value); }
  std::string_view whole_in(std::string_view text) const { return text.substr(begin, end - begin); }
};

std::size_t end_of_string(std::string_view text, std::size_t at) {
  for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\' ? 1 : 0;
  return at;
}

/// Finds the items at every depth. The text does not have to be valid JSON.
std::vector<Item> items_of(std::string_view text) {
  std::vector<Item> items;
  std::vector<Item> open;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    const std::size_t next = std::min(text.find_first_not_of(kSpace, at + 1), text.size());
    if (c == '"') at = end_of_string(text, at);
    if (c == '{' || c == '[') open.push_back({next, next, 0});
    if (open.empty()) continue;
    if (c == ':') open.back().value = next;
    if (c != ',' && c != '}' && c != ']') continue;
    if (at > open.back().value) items.push_back({open.back().begin, open.back().value, at});
    open.back() = {next, next, 0};
    if (c != ',') open.pop_back();
  }
  return items;
}

std::string draw_extreme(Choices& random) {
  if (random.one_in(2)) return std::to_string(random.between(-1, 20));
  if (random.one_in(2)) {
    const std::uint64_t power = std::uint64_t{1} << random.pick({8, 10, 16, 20, 24, 30, 31, 32, 35, 62, 63});
    const std::string number = std::to_string(power - 1 + random.below(3));
    return random.one_in(8) ? "-" + number : number;
  }
  return random.pick({"null",
                      "true",
                      "false",
                      "[]",
                      "{}",
                      "[[]]",
                      "[0]",
                      "\"\"",
                      "\"1\"",
                      "\"NaN\"",
                      "0.5",
                      "-0.0",
                      "1e-46",
                      "1e-39",
                      "3.4028235e38",
                      "1e39",
                      "1e308",
                      "1e3",
                      "18446744073709551616",
                      R"("\u0000\n\ud83d\ude00")",
                      "/* comment */ 1",
                      "[1,]",
                      "// comment\n0"});
}

void drop(std::string& text, const Item& item) {
  const std::size_t before = text.find_last_not_of(kSpace, item.begin - 1);
  const std::size_t begin = text[item.end] != ',' && text[before] == ',' ? before : item.begin;
  text.erase(begin, item.end + (text[item.end] == ',' ? 1 : 0) - begin);
}

/// Finds the item's key in the donor, and inserts a member that is next to it there, which the reader
/// probably knows too. If there is none to insert, it copies the donor's value.
void borrow(std::string& text, const Item& item, std::string_view donor, Choices& random) {
  std::vector<Item> offered = items_of(donor);
  random.shuffle(offered);
  const auto twin =
      std::ranges::find_if(offered, [&](const Item& one) { return one.key_in(donor) == item.key_in(text); });
  if (twin == offered.end()) return;
  for (const Item& other : offered) {
    const bool beside = other.begin == donor.find_first_not_of(kSpace, twin->end + 1) ||
                        twin->begin == donor.find_first_not_of(kSpace, other.end + 1);
    if (!beside || text.find(other.key_in(donor)) != std::string::npos) continue;
    text.insert(item.begin, std::string(other.whole_in(donor)) + ", ");
    return;
  }
  text.replace(item.value, item.end - item.value, twin->value_in(donor));
}

}  // namespace

bool mutate_json(std::string& text, std::string_view donor, Choices& random) {
  const std::vector<Item> items = items_of(text);
  if (items.empty()) return false;
  const Item item = random.pick(items);
  const auto replace_value = [&](const std::string& value) {
    text.replace(item.value, item.end - item.value, value);
  };
  switch (random.below(8)) {
    case 0: drop(text, item); break;
    case 1:
      // A duplicate key is a syntax error, so mostly only the elements of arrays are duplicated.
      if (item.begin == item.value || random.one_in(16)) {
        text.insert(item.begin, std::string(item.whole_in(text)) + ", ");
        break;
      }
      [[fallthrough]];
    case 2: replace_value(std::string(random.pick(items).value_in(text))); break;
    case 3:
    case 4: borrow(text, item, donor, random); break;
    default: replace_value(draw_extreme(random));
  }
  return true;
}

std::vector<std::string> smaller_json(const std::string& text) {
  std::vector<std::string> smaller;
  for (const Item& item : items_of(text)) drop(smaller.emplace_back(text), item);
  std::ranges::sort(smaller, {},
                    [](const std::string& one) { return std::pair(one.size(), std::string_view(one)); });
  return smaller;
}

}  // namespace attnfuzz::fuzz
