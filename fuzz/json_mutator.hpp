// Changes JSON text so that it stays JSON, since nearly any change of bytes would stop at the syntax check.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "properties/choices.hpp"

namespace attnfuzz::fuzz {

/// Replaces, drops or adds one member or element. New members come from `donor`, and new values from there or
/// from a list of extremes. Returns false if the text has no member to work on.
bool mutate_json(std::string& text, std::string_view donor, Choices& random);

/// The text without one member or element, for each of them, shortest first.
std::vector<std::string> smaller_json(const std::string& text);

}  // namespace attnfuzz::fuzz
