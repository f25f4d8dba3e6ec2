// A finding's files in the --out folder, and the command that replays it.
#pragma once

#include <string>

#include "driver/options.hpp"
#include "harness/worker/worker.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz::driver {

/// Both return the path, and overwrite nothing. A script is named after the finding's file.
std::string save_case(const Options& options, const Finding& finding);
std::string save_script(const Options& options, const Finding& finding, const std::string& script);

/// What follows the file in a command that runs a case on the subject as these options would.
std::string replay_flags(const Options& options, const Subject& subject);
std::string replay_line(const Options& options, const std::string& file, const std::string& flags);

/// For a finding that has its file. A case outside the contract replays only with --strict.
void set_replay_line(const Options& options, const Contract& contract, const std::string& flags,
                     Finding& finding);

/// For findings out of a record, whose paths may be another machine's: saves each case in the --out folder,
/// with its script if that is still where the finding says, and points its replay line there.
void adopt_findings(const Options& options, SubjectResult& result, const std::string& flags);

}  // namespace attnfuzz::driver
