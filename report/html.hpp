// The report as one self-contained HTML page. See docs/reference/report.md.
#pragma once

#include <filesystem>
#include <string>

#include "problem/result/result.hpp"

namespace attnfuzz::report {

std::string result_html(const Result& result);

/// Writes `folder`/report.html, and returns the path used. It replaces an earlier page only if that is
/// unedited, and otherwise uses the next free name. Throws an Error.
std::filesystem::path write_page(const std::filesystem::path& folder, const Result& result);

/// Replaces the page that write_page() would replace, and does nothing if there is none.
void replace_page(const std::filesystem::path& folder, const Result& result);

}  // namespace attnfuzz::report
