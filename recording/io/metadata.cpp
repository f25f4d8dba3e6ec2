#include "recording/io/metadata.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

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

/// A word that JSON lacks, such as inf or torch.bfloat16, becomes a string.
std::string word_as_json(std::string_view word) {
  if (word == "None") return "null";
  if (word == "True" || word == "False") return plain_word(word);
  return nlohmann::json::accept(word) ? std::string(word) : '"' + std::string(word) + '"';
}

/// Copies the string literal that starts at `at`, and returns the index of its closing quote.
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
      // Drop the name of a call such as np.float32(0.5) or tensor([1, 2]), and keep its arguments.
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
  // A dict that cannot be parsed is an error, because it may hold options that change the answer.
  const auto parse = [&] { return parse_metadata(entry.value); };
  for (const Entry& member : in_context(excerpt(entry.key) + " looks like a dict of options, but", parse))
    entries.push_back({path_to(excerpt(entry.key), member.key), member.value});
}

std::optional<std::vector<double>> numbers_in(std::string_view text) {
  std::vector<double> numbers;
  for (std::string_view word : words_of_list(text, "[](),\"\t\r\n ")) {
    double& number = numbers.emplace_back(is_spelled(word, "true") ? 1 : 0);
    if (is_spelled(word, "true false")) continue;
    if (word.starts_with('+')) word.remove_prefix(1);
    const auto [stop, error] = std::from_chars(word.data(), word.data() + word.size(), number);
    if (error != std::errc() || stop != word.data() + word.size()) return std::nullopt;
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

std::vector<std::string_view> words_of_list(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> words;
  for (std::size_t at = 0; (at = text.find_first_not_of(separators, at)) != std::string_view::npos;) {
    words.push_back(text.substr(at, text.find_first_of(separators, at) - at));
    at += words.back().size();
  }
  return words;
}

bool is_among(std::string_view word, std::string_view words) {
  for (std::size_t at = 0; at < words.size();) {
    const std::size_t end = std::min(words.find(' ', at), words.size());
    if (words.substr(at, end - at) == word) return true;
    at = end + 1;
  }
  return false;
}

}  // namespace attnfuzz::recording
