// Results for a terminal or a log.
#pragma once

#include <string>
#include <string_view>

#include "problem/result.hpp"

namespace attnfuzz::report {

std::string subject_text(const SubjectResult& result, bool colour);

/// The closing line.
std::string verdict_text(const Result& result, bool colour);

/// With control characters spelled out, so that a subject's words cannot steer a terminal. Keeps line breaks.
std::string printable(std::string_view text);

/// As one word for a POSIX shell.
std::string shell_word(std::string_view text);

}  // namespace attnfuzz::report
