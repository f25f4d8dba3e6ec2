// Saves a finding's files in the --out folder, and builds the command that replays it.
#pragma once

#include <string>

#include "driver/options.hpp"
#include "harness/worker/worker.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz::driver {

/// Both return the path, and overwrite nothing. A script is named after the finding's file.
std::string save_case(const Options& options, const Finding& finding);
std::string save_script(const Options& options, const Finding& finding, const std::string& script);
/// Saves the finding's refuting case, if it has one, beside its own.
void save_refuting_case(const Options& options, Finding& finding);

/// Returns the flags with which `replay` runs a case on the subject as these options did.
std::string replay_flags(const Options& options, const Subject& subject);
std::string hang_timeout_flag(const Options& options);
std::string replay_line(const Options& options, const std::string& file, const std::string& flags);

/// The finding's file must be set. If the case is outside the contract, the command gets --strict.
void set_replay_line(const Options& options, const Contract& contract, const std::string& flags,
                     Finding& finding);

/// The paths in a shard's record may be from another machine. This saves each finding's case in the --out
/// folder, copies its script there if that still exists, and updates its replay command.
void adopt_findings(const Options& options, SubjectResult& result, const std::string& flags);

}  // namespace attnfuzz::driver
