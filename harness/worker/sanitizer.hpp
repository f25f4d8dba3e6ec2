// Runs a worker under NVIDIA's compute-sanitizer.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "harness/worker/process.hpp"
#include "support/enums.hpp"

namespace attnfuzz {

enum class Sanitizer { none, memcheck, racecheck, initcheck, synccheck };
constexpr auto names(Sanitizer) {
  return std::array{"none", "memcheck", "racecheck", "initcheck", "synccheck"};
}

/// Throws an Error if compute-sanitizer is not installed.
Command under_sanitizer(Sanitizer tool, const Command& command);

/// Returns the start of the first report in what such a process printed. Throws an Error if compute-sanitizer
/// says that it could not do its own work.
std::optional<std::string> sanitizer_report(std::string_view output);

}  // namespace attnfuzz
