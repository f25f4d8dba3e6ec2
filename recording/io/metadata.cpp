#include "recording/io/metadata.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "support/error.hpp"
#include "support/field.hpp"
#include "support/json_writer.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::recording {
namespace {

bool is_word_letter(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.' || c == '-' || c == '+';
}

void add_members(const nlohmann::json& object, const std::string& parent, std::vector<Entry>& entries) {
  for (auto member = object.begin(); member != object.end(); ++member) {
    const std::string key = path_to(parent, member.key());
    if (member->is_object()) {
      add_members(*member, excerpt(key), entries);
    } else {
      entries.push_back({key, member->is_string() ? member->get<std::string>() : member->dump()});
    }
  }
}

/// What JSON has no word for, such as inf or torch.bfloat16, becomes a string.
std::string word_as_json(std::string_view word) {
  if (word == "None") return "null";
  if (word == "True" || word == "False") return plain_word(word);
  return nlohmann::json::accept(word) ? std::string(word) : '"' + std::string(word) + '"';
}

/// Copies the string that starts at `at`, and returns the place of its closing quote.
std::size_t copy_string(std::string_view literal, std::size_t at, std::string& json) {
  const char quote = literal[at];
  json += '"';
  for (++at; at < literal.size() && literal[at] != quote; ++at) {
    const bool escaped = literal[at] == '\\' && at + 1 < literal.size();
    if (escaped) ++at;
    if (literal[at] == '"' || (escaped && literal[at] != '\'')) json += '\\';
    json += literal[at];
  }
  json += '"';
  return at;
}

}  // namespace

std::string python_as_json(std::string_view literal) {
  std::string json;
  for (std::size_t at = 0; at < literal.size(); ++at) {
    const char c = literal[at];
    if (c == '\'' || c == '"') {
      at = copy_string(literal, at, json);
    } else if (is_word_letter(c)) {
      const std::size_t start = at;
      while (at + 1 < literal.size() && is_word_letter(literal[at + 1])) ++at;
      const std::string_view word = literal.substr(start, at + 1 - start);
      // Of np.float32(0.5) or tensor([1, 2]) only the numbers count.
      if (!literal.substr(at + 1).starts_with('(')) json += word_as_json(word);
    } else {
      json += c == '(' ? '[' : c == ')' ? ']' : c;
    }
  }
  return json;
}

std::vector<Entry> parse_metadata(std::string_view bytes) {
  std::shared_ptr<const nlohmann::json> document;
  try {
    document = parse_json(bytes);
  } catch (const Error& as_json) {
    try {
      document = parse_json(python_as_json(decode_text(bytes)));
    } catch (const Error&) {
      throw as_json;
    }
  }
  if (!document->is_object()) throw Error("must be an object, such as {\"causal\": true}");
  std::vector<Entry> entries;
  add_members(*document, "", entries);
  return entries;
}

std::string metadata_text(const std::vector<Entry>& entries) {
  Json object = Json::object();
  for (const Entry& entry : entries) object[entry.key] = entry.value;
  return pretty(object);
}

void add_entry(Entry entry, std::vector<Entry>& entries) {
  if (!plain_word(entry.value).starts_with('{')) return entries.push_back(std::move(entry));
  try {
    for (const Entry& member : parse_metadata(entry.value))
      entries.push_back({path_to(excerpt(entry.key), member.key), member.value});
  } catch (const Error& error) {
    // It may well hold the options, so the call cannot be known without it.
    throw Error(excerpt(entry.key) + " looks like a dict of options, but: " + error.what());
  }
}

std::optional<std::vector<double>> numbers_in(std::string_view text) {
  std::string words(text);
  const auto is_separator = [](char c) {
    return std::string_view("[](),\"\t\r\n").find(c) != std::string::npos;
  };
  std::ranges::replace_if(words, is_separator, ' ');
  std::vector<double> numbers;
  for (std::size_t at = words.find_first_not_of(' '); at != std::string::npos;) {
    const std::size_t end = std::min(words.find(' ', at), words.size());
    const std::string word = plain_word(std::string_view(words).substr(at, end - at));
    double number = word == "true" ? 1 : 0;
    const char* first = &words[at] + (words[at] == '+' ? 1 : 0);
    if (word != "true" && word != "false") {
      const auto [stop, error] = std::from_chars(first, &words[end], number);
      if (error != std::errc() || stop != &words[end]) return std::nullopt;
    }
    numbers.push_back(number);
    at = words.find_first_not_of(' ', end);
  }
  return numbers;
}

std::string plain_word(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  std::string word(text.substr(0, text.find_last_not_of(kSpace) + 1));
  for (char& c : word) c = c == '-' ? '_' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return word;
}

}  // namespace attnfuzz::recording
