// Results for a terminal or a log.
#pragma once

#include <string>
#include <string_view>

#include "problem/result/result.hpp"
#include "report/explanation.hpp"

namespace attnfuzz::report {

/// `verbose` adds the tables of properties and features.
std::string subject_text(const SubjectResult& result, bool colour, bool verbose = false);

/// What was and was not tested, for just above the closing line.
std::string scope_text(const Result& result);

std::string finding_text(const std::string& subject, const Finding& finding, bool colour,
                         bool outside = false);

/// Only the lines that an explanation adds to a finding.
std::string explanation_text(const Explanation& explanation);

// The parts of a subject and a finding that the page shows as well.
std::vector<Line> summary_lines(const SubjectResult& result, bool verbose);
std::vector<Line> finding_lines(const Finding& finding, bool for_terminal);
std::string origin_text(const Finding& finding);

/// The finding's case as JSON, cut short if it is long. Empty if it has none.
std::string case_excerpt(const Finding& finding);

/// How the known failure fared, as words that follow its name.
std::string known_text(const KnownCount& known);

std::string warm_up_text(const SubjectResult& result);

/// The closing line.
std::string verdict_text(const Result& result, bool colour);

/// With control characters and bytes that are not UTF-8 spelled out, so that a subject's words cannot steer a
/// terminal. Keeps line breaks.
std::string printable(std::string_view text);

/// Printable, and with no character that HTML or XML reads as markup, in text or in a quoted attribute.
std::string markup_text(std::string_view text);

/// As one word for a POSIX shell.
std::string shell_word(std::string_view text);

}  // namespace attnfuzz::report
