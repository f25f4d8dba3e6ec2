#pragma once

#include <functional>

#include "cli/judge_recording.hpp"
#include "recording/merge.hpp"

namespace attnfuzz::cli {

/// What judge_recording() does for a merge. `command_for` gives the command that judges one output again.
std::vector<Judged> judge_merge(const Options& options, const recording::Source& source,
                                const recording::Archive& archive,
                                const std::function<std::string(const std::string&)>& command_for);

}  // namespace attnfuzz::cli
