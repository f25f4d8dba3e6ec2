#include "harness/worker/sanitizer.hpp"

#include <unistd.h>

#include <cstdlib>
#include <sstream>

#include "support/error.hpp"

namespace attnfuzz {
namespace {

std::string find_program() {
  const auto variable = [](const char* name) {
    return std::string(std::getenv(name) != nullptr ? std::getenv(name) : "");
  };
  std::istringstream folders(variable("PATH") + ":" + variable("CUDA_HOME") + "/bin:/usr/local/cuda/bin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (std::string path = folder + "/compute-sanitizer"; access(path.c_str(), X_OK) == 0) return path;
  }
  throw Error("--sanitizer needs the CUDA Toolkit's compute-sanitizer, which is not on the PATH");
}

/// The tool adds these lines after the subject's own crash, which is reported as a crash.
bool is_about_the_exit(std::string_view line) {
  return line.starts_with("Error: process didn't terminate successfully") ||
         line.starts_with("Target application returned an error") ||
         line.starts_with("The application may have hit an error");
}

/// The tool's own messages start with a severity. Among reports on a kernel, only racecheck's do too.
bool is_about_the_tool(std::string_view line) {
  const bool has_severity =
      line.starts_with("Error") || line.starts_with("Warning") || line.starts_with("Fatal:");
  const bool is_race =
      line.find("Race reported") != std::string_view::npos || line.find("hazard") != std::string_view::npos;
  return (has_severity && !is_race) || line.starts_with("Internal Sanitizer Error") ||
         line.starts_with("Unable to find injection library");
}

}  // namespace

Command under_sanitizer(Sanitizer tool, const Command& command) {
  // API errors are not reported, because the subject must report its own and libraries cause some on purpose.
  Command wrapped{find_program(),
                  "--tool",
                  std::string(name_of(tool)),
                  "--report-api-errors",
                  "no",
                  "--show-backtrace",
                  "no",
                  "--print-limit",
                  "4"};
  wrapped.insert(wrapped.end(), command.begin(), command.end());
  return wrapped;
}

std::optional<std::string> sanitizer_report(std::string_view output) {
  constexpr std::string_view kPrefix = "========= ";
  constexpr int kLines = 4;
  constexpr std::size_t kLineBytes = 200;
  std::istringstream lines{std::string(output)};
  std::string report;
  int count = 0;
  for (std::string line; count < kLines && std::getline(lines, line);) {
    const std::size_t start = line.find_first_not_of(' ', kPrefix.size());
    if (!line.starts_with(kPrefix) || start == std::string::npos) {
      if (count > 0) break;
      continue;
    }
    std::string text = line.substr(start);
    // A template's name can be long, and the place in the kernel follows it.
    if (text.size() > kLineBytes) text.replace(kLineBytes / 2, text.size() - kLineBytes, "...");
    if (text == "COMPUTE-SANITIZER" || text.find("SUMMARY: 0 ") != std::string::npos ||
        is_about_the_exit(text))
      continue;
    if (count == 0 && is_about_the_tool(text)) {
      throw Error(
          "compute-sanitizer could not do its work. Use the one of a Toolkit that supports this GPU and "
          "driver, or run without --sanitizer\nThe error was: " +
          text);
    }
    report += (count++ > 0 ? "\n" : "") + text;
  }
  return count > 0 ? std::optional(report) : std::nullopt;
}

}  // namespace attnfuzz
