#include "report/markdown.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "report/text.hpp"
#include "support/words.hpp"

namespace attnfuzz::report {
namespace {

/// On one line, with every character that could be markup escaped.
std::string inline_text(std::string_view text) {
  std::string safe;
  for (const char c : printable(text)) {
    if (std::ispunct(static_cast<unsigned char>(c)) != 0 && c != ',') safe += '\\';
    safe += c == '\n' ? ' ' : c;
  }
  return safe;
}

/// In a fence longer than any run of backticks inside.
std::string block(std::string_view text, const char* language) {
  const std::string shown = printable(text);
  std::string fence = "```";
  while (shown.find(fence) != std::string::npos) fence += '`';
  return fmt::format("{0}{1}\n{2}{3}{0}\n\n", fence, language, shown, shown.ends_with('\n') ? "" : "\n");
}

std::string findings_section(const SubjectResult& result, const std::vector<Finding>& findings,
                             const char* title) {
  std::string text;
  for (const Finding& finding : findings) {
    text += fmt::format("### {}: {}, {}\n\n", title, inline_text(result.subject), finding.property);
    if (const std::string cause = first_cause(finding); !cause.empty())
      text += "**Cause:** " + inline_text(cause) + "\n\n";
    text +=
        block(finding_text(result.subject, finding, false, &findings == &result.outside_findings), "text");
    if (const std::string excerpt = case_excerpt(finding); !excerpt.empty())
      text += "<details><summary>The case</summary>\n\n" + block(excerpt, "json") + "</details>\n\n";
  }
  return text;
}

}  // namespace

std::string result_markdown(const Result& result) {
  std::string text =
      fmt::format("## attnfuzz {}\n\n{}\n\n", result.command, inline_text(verdict_text(result, false)));
  if (result.subjects.empty()) return text;
  text +=
      "| Subject | Device | Verdict | Passed | Failed | Known | Not run |\n|---|---|---|--:|--:|--:|--:|\n";
  std::string notes;
  for (const SubjectResult& subject : result.subjects) {
    text += fmt::format("| {} | {} | {} | {} | {} | {} | {} |\n", inline_text(subject.subject),
                        inline_text(subject.device), name_of(status_of(subject)), with_commas(subject.passed),
                        with_commas(subject.failed), with_commas(subject.excused),
                        with_commas(subject.too_large + subject.outside));
    const auto note = [&](const std::string& words) {
      notes += fmt::format("- {}: {}\n", inline_text(subject.subject), inline_text(words));
    };
    if (const std::string why = trouble_of(subject); !why.empty()) note(why);
    if (subject.warm_ups > 0) note(warm_up_text(subject));
    for (const std::string& remark : subject.remarks) note(remark);
    for (const KnownCount& known : subject.known)
      note(fmt::format("known failure \"{}\" {}", known.reason, known_text(known)));
  }
  text += fmt::format("\nSeed {}, generator version {}.\n\n{}{}", result.seed, result.generator_version,
                      notes, notes.empty() ? "" : "\n");
  for (const SubjectResult& subject : result.subjects)
    text += findings_section(subject, subject.findings, "Fault");
  for (const SubjectResult& subject : result.subjects)
    text += findings_section(subject, subject.outside_findings, "Outside the contract");
  if (const std::string scope = scope_text(result); !scope.empty())
    text += "### Scope\n\n" + block(scope, "text");
  return text;
}

}  // namespace attnfuzz::report
