#pragma once

#include <span>
#include <string>

#include "problem/result/result.hpp"

namespace attnfuzz::report {

/// Returns a report in Markdown, ready for a bug tracker. `environment` lists the versions and the device.
std::string bug_report(const std::string& subject, const Finding& finding, const std::string& script,
                       std::span<const std::string> environment);

/// Returns where the report of a finding lies, if the finding has a script.
std::string bug_report_path(const Finding& finding);

}  // namespace attnfuzz::report
