#pragma once

#include <vector>

#include "driver/options.hpp"
#include "recording/files.hpp"
#include "recording/judge.hpp"

namespace attnfuzz::driver {

/// The verdict on each output of each call in one recording. Throws an Error, which does not name the path,
/// if the recording cannot be read.
std::vector<recording::Judged> judge_recording(const Options& options, const recording::Source& source);

}  // namespace attnfuzz::driver
