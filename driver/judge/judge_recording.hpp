#pragma once

#include <vector>

#include "driver/options.hpp"
#include "recording/files.hpp"
#include "recording/judge.hpp"

namespace attnfuzz::driver {

/// Judges each output of each call. If the recording is unreadable, it throws an Error that omits the path.
std::vector<recording::Judged> judge_recording(const Options& options, const recording::Source& source);

}  // namespace attnfuzz::driver
