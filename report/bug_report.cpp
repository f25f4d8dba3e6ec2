#include "report/bug_report.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "report/text.hpp"

namespace attnfuzz::report {
namespace {

/// The fence is longer than any run of backticks in the text, so the text cannot end the block.
std::string fenced(const std::string& text, const char* language = "text") {
  std::string fence = "```";
  while (text.find(fence) != std::string::npos) fence += '`';
  return fmt::format("{0}{1}\n{2}{3}{0}\n", fence, language, printable(text),
                     text.ends_with('\n') ? "" : "\n");
}

std::string lines_named(const Finding& finding, std::initializer_list<std::string_view> names) {
  std::string text;
  for (const auto& [name, line] : finding_lines(finding, false)) {
    if (std::ranges::count(names, name) > 0) text += (name == "needs" ? "needs " : "") + line + '\n';
  }
  return text;
}

const char* headline_of(Fault fault) {
  if (fault == Fault::wrong_gradient) return "Wrong attention gradients";
  if (is_numerical(fault)) return "Wrong attention output";
  if (fault == Fault::crash) return "Crash in attention";
  return fault == Fault::error || fault == Fault::refusal ? "Attention raises an error on a valid call"
                                                          : "Fault in attention";
}

}  // namespace

std::string bug_report(const std::string& subject, const Finding& finding, const std::string& script,
                       std::span<const std::string> environment) {
  std::string text = fmt::format("# {}\n", headline_of(finding.failure.fault));
  const auto add = [&](const char* heading, const std::string& body, const char* language = "text") {
    if (!body.empty()) text += fmt::format("\n## {}\n\n{}", heading, fenced(body, language));
  };
  add("What happens", fmt::format("{}\n{}\n{}", subject, fmt::join(describe(finding.smallest), "\n"),
                                  finding.failure.detail));
  add("When it happens", lines_named(finding, {"when", "needs"}));
  add("Likely cause", lines_named(finding, {"cause", "keys"}));
  add("To reproduce", script, "python");
  add("Versions", fmt::format("{}\nattnfuzz {}", fmt::join(environment, "\n"), ATTNFUZZ_VERSION));
  return text;
}

std::string bug_report_path(const Finding& finding) {
  return finding.script.empty() ? ""
                                : std::filesystem::path(finding.script).replace_extension(".md").string();
}

}  // namespace attnfuzz::report
