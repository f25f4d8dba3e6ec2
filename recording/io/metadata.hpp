// The text that is saved with tensors: JSON, or the output of Python's str(). It is always UTF-8.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "recording/io/array.hpp"

namespace attnfuzz::recording {

/// Parses a JSON object or a Python dict. The members of a nested one are named by their paths.
std::vector<Entry> parse_metadata(std::string_view bytes);
std::string metadata_text(const std::vector<Entry>& entries);

/// Adds the entry. If its value is itself an object or a dict, adds the members instead.
void add_entry(Entry entry, std::vector<Entry>& entries);

/// Translates a Python literal made of dicts, lists, tuples, strings, numbers and constants.
std::string python_as_json(std::string_view literal);

/// Parses a number, a boolean, or a flat list of them. Returns nothing for any other text.
std::optional<std::vector<double>> numbers_in(std::string_view text);

/// Normalises a name or value: trims it, converts it to lower case, and turns dashes into underscores.
std::string plain_word(std::string_view text);

/// Splits `text` at any of the `separators`, and drops the empty pieces.
std::vector<std::string_view> words_of_list(std::string_view text, std::string_view separators = " ");
/// Whether `word` is in `words`, a list separated by spaces.
bool is_among(std::string_view word, std::string_view words);
/// The same after `text` has been normalised by plain_word().
inline bool is_spelled(std::string_view text, std::string_view words) {
  return is_among(plain_word(text), words);
}

}  // namespace attnfuzz::recording
