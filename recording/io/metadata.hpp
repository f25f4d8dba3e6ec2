// The text that travels with tensors: JSON, or what Python's str() makes of a value.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "recording/io/array.hpp"

namespace attnfuzz::recording {

/// The members of a JSON object or a Python dict, and of those nested in it under their paths. Throws an
/// Error.
std::vector<Entry> parse_metadata(std::string_view bytes);
std::string metadata_text(const std::vector<Entry>& entries);

/// Adds the entry or, if its value is itself such an object, its members.
void add_entry(Entry entry, std::vector<Entry>& entries);

/// For a Python literal of dicts, lists, tuples, strings, numbers and constants.
std::string python_as_json(std::string_view literal);

/// One number or truth value, or a flat list of them. Unset for anything else.
std::optional<std::vector<double>> numbers_in(std::string_view text);

/// Trimmed, in lower case, and with underscores for dashes.
std::string plain_word(std::string_view text);

}  // namespace attnfuzz::recording
