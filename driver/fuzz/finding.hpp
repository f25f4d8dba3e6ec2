// Turns a fuzzer's failing input into a finding.
#pragma once

#include "driver/fuzz/program.hpp"
#include "driver/suite/run_suite.hpp"

namespace attnfuzz::driver {

/// If the input decodes to a case that a subject fails, the case is shrunk and saved as in `check`. Otherwise
/// the bytes are shrunk and saved for `fuzz --replay`. `subject` is null if the program ran its linked code.
void add_finding(const Options& options, const FuzzProgram& program, const Subject* subject,
                 const FailedInput& failed, const SuiteObserver& observer, SubjectResult& result);

/// Runs an input that add_finding() saved, or one from a corpus. If it fails, this adds a finding.
void replay_input(const Options& options, const FuzzProgram& program, SubjectResult& result);

}  // namespace attnfuzz::driver
