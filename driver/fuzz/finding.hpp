// From an input that failed to a finding.
#pragma once

#include "driver/fuzz/program.hpp"
#include "driver/suite/run_suite.hpp"

namespace attnfuzz::driver {

/// Where a subject shows the fault on the input's case, the finding is that case, shrunk and saved as by
/// `check`. Otherwise it is the input, shrunk as bytes and saved for `fuzz --replay`. `subject` is the one
/// that the program ran instead of its own code, if any.
void add_finding(const Options& options, const FuzzProgram& program, const Subject* subject,
                 const FailedInput& failed, const SuiteObserver& observer, SubjectResult& result);

/// Runs the input in a file that add_finding() saved, or in one of a corpus, and adds its finding if it
/// fails.
void replay_input(const Options& options, const FuzzProgram& program, SubjectResult& result);

}  // namespace attnfuzz::driver
