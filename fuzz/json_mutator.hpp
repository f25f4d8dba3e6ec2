// Mutates JSON text so that it stays valid, because most random changes to bytes fail the syntax check.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "properties/choices.hpp"

namespace attnfuzz::fuzz {

/// Replaces, drops or adds one member or element. New members come from `donor`, and new values from there or
/// from a list of extremes. Returns false if the text has no member to work on.
bool mutate_json(std::string& text, std::string_view donor, Choices& random);

/// Returns every text that lacks one member or element, shortest first.
std::vector<std::string> smaller_json(const std::string& text);

}  // namespace attnfuzz::fuzz
