#pragma once

#include <string>

namespace attnfuzz {

/// Converts text such as "30s" or "10m" to seconds. Throws an Error that starts with `name`.
double parse_duration(const char* name, const std::string& text);

}  // namespace attnfuzz
