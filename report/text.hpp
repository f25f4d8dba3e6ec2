// The result as text, for a terminal or a log.
#pragma once

#include <string>
#include <string_view>

#include "problem/result/result.hpp"
#include "report/explanation.hpp"

namespace attnfuzz::report {

/// `verbose` adds the tables of properties and features.
std::string subject_text(const SubjectResult& result, bool colour, bool verbose = false);

/// Says what was and was not tested. It is printed just above the verdict.
std::string scope_text(const Result& result);

std::string finding_text(const std::string& subject, const Finding& finding, bool colour,
                         bool outside = false);

/// One line about a failing case, which is printed before the case is shrunk.
std::string failure_notice(const std::string& subject, std::int64_t case_index, const Failure& failure);

/// A short form of the finding, which is printed while the run goes on.
std::string finding_notice(const std::string& subject, const Finding& finding);

/// Calls `visit(subject, finding, outside)` for all faults, and then for all findings outside the contracts.
void for_each_finding(const Result& result, auto visit) {
  for (const bool outside : {false, true}) {
    for (const SubjectResult& one : result.subjects) {
      for (const Finding& finding : outside ? one.outside_findings : one.findings)
        visit(one.subject, finding, outside);
    }
  }
}

// The HTML page uses the following parts too.
std::vector<Line> summary_lines(const SubjectResult& result, bool verbose);
std::vector<Line> finding_lines(const Finding& finding, bool for_terminal);
std::string origin_text(const Finding& finding);
/// The name of each feature that passing cases exercised, followed by `gap` and the number of those cases.
std::string exercised_features(const SubjectResult& result, std::string_view gap);

/// The result's summary_lines(), as the terminal shows them.
std::string summary_text(const SubjectResult& result);

inline std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

/// Breaks lines at spaces, so that they fit in 110 columns when they are indented by `indent`.
std::string folded(std::string text, std::size_t indent);

/// Returns the finding's case as JSON, truncated if it is long, or an empty string if it has no case.
std::string case_excerpt(const Finding& finding);

/// Returns the end of a sentence about the known failure, such as "still fails, in 3 of 9 cases".
std::string known_text(const KnownCount& known);

std::string verdict_text(const Result& result, bool colour);

/// Replaces control characters (except newlines) and invalid UTF-8 with hex escapes, so that a subject's
/// message cannot control the terminal.
std::string printable(std::string_view text);

/// Like printable(), and also escapes the text for an HTML or XML element or quoted attribute.
std::string markup_text(std::string_view text);

/// Quotes the text as one word for a POSIX shell.
std::string shell_word(std::string_view text);

}  // namespace attnfuzz::report
