#include "report/markdown.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "report/text.hpp"
#include "support/words.hpp"

namespace attnfuzz::report {
namespace {

/// Lengthens `fence` until `text` does not contain it, so that the text cannot close it.
std::string fence_for(const std::string& text, std::string fence) {
  while (text.find(fence) != std::string::npos) fence += '`';
  return fence;
}

/// Puts the text on one line in a code span, where Markdown interprets nothing and so needs no escapes.
std::string code_span(std::string_view text) {
  std::string shown = printable(text);
  std::ranges::replace(shown, '\n', ' ');
  const std::string fence = fence_for(shown, "`");
  // The spaces keep a backtick at either end of the text apart from the fence.
  return shown.empty() ? "" : fmt::format("{0}{1}{2}{1}{0}", fence, fence.size() > 1 ? " " : "", shown);
}

/// A pipe ends a table's cell even inside a code span, and parsers disagree on how to escape it.
std::string code_cell(std::string_view text) {
  std::string cell;
  for (const char c : code_span(text)) cell += c == '|' ? "\\x7c" : std::string(1, c);
  return cell;
}

std::string block(std::string_view text, const char* language) {
  const std::string shown = printable(text);
  return fmt::format("{0}{1}\n{2}{3}{0}\n\n", fence_for(shown, "```"), language, shown,
                     shown.ends_with('\n') ? "" : "\n");
}

/// The cells are padded, so that the columns line up in plain text too.
std::string subject_table(const Result& result) {
  std::vector<std::array<std::string, 7>> table{
      {"Subject", "Device", "Verdict", "Passed", "Failed", "Known", "Not run"},
      {"---", "---", "---", "--:", "--:", "--:", "--:"}};
  for (const SubjectResult& one : result.subjects) {
    table.push_back({code_cell(one.subject), code_cell(one.device), std::string(name_of(status_of(one))),
                     with_commas(one.passed), with_commas(one.failed), with_commas(one.excused),
                     with_commas(cases_skipped(one))});
  }
  std::string text;
  for (const auto& cells : table) {
    for (std::size_t i = 0; i < cells.size(); ++i) {
      std::size_t width = 0;
      for (const auto& other : table) width = std::max(width, other[i].size());
      text += fmt::format("| {:<{}} ", cells[i], width);
    }
    text += "|\n";
  }
  return text;
}

std::string finding_section(const std::string& subject, const Finding& finding, bool outside) {
  std::string text = fmt::format("### {}: {}, {}\n\n", outside ? "Outside the contract" : "Fault",
                                 code_span(subject), code_span(finding.property));
  if (const std::string cause = first_cause(finding); !cause.empty())
    text += "**Cause:** " + code_span(cause) + "\n\n";
  text += block(finding_text(subject, finding, false, outside), "text");
  if (const std::string excerpt = case_excerpt(finding); !excerpt.empty())
    text += "<details><summary>The case</summary>\n\n" + block(excerpt, "json") + "</details>\n\n";
  return text;
}

}  // namespace

std::string result_markdown(const Result& result) {
  std::string text =
      fmt::format("## attnfuzz {}\n\n{}", result.command, block(verdict_text(result, false), "text"));
  if (result.subjects.empty()) return text;
  text += fmt::format("{}\nSeed {}, generator version {}.\n\n", subject_table(result), result.seed,
                      result.generator_version);
  std::string notes;
  for (const SubjectResult& subject : result.subjects)
    notes += subject.subject + '\n' + summary_text(subject);
  text += block(notes, "text");
  for_each_finding(result, [&](const auto&... finding) { text += finding_section(finding...); });
  if (const std::string scope = scope_text(result); !scope.empty())
    text += "### Scope\n\n" + block(scope, "text");
  return text;
}

}  // namespace attnfuzz::report
