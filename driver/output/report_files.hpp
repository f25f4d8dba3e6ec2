// The reports that CI reads by name: JUnit, JSON and Markdown.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "driver/options.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz::driver {

/// Writes the reports and the page of what `work` returns, or of what kept it from returning, and concludes.
/// A result with any trouble has no verdict.
int with_report_files(const Options& options, const std::string& command,
                      const std::function<Result()>& work);

/// For a command line that ended in an error, perhaps before it was parsed. The reports and the page that an
/// earlier run left in its folder are made to say so, and no longer stand as this run's. It creates no file
/// where there was none.
void withdraw_reports(const std::vector<std::string>& words, const std::string& why);

}  // namespace attnfuzz::driver
