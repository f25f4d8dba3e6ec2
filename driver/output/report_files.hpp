// The reports that CI reads by name: JUnit, JSON and Markdown.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "driver/options.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz::driver {

/// Runs `work`, writes the reports and the HTML page of its result or its error, and calls conclude(). A run
/// that was cut short has no verdict, even if it has findings.
int with_report_files(const Options& options, const std::string& command,
                      const std::function<Result()>& work);

/// Call this after any error, even one in parsing the arguments. It rewrites an earlier run's reports in the
/// --out folder to show the error, so that nobody takes them for this run's. It creates no new file.
void withdraw_reports(const std::vector<std::string>& words, const std::string& why);

}  // namespace attnfuzz::driver
