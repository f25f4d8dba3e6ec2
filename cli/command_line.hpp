// The commands, their flags and their help.
#pragma once

#include "driver/options.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz::driver {

inline constexpr int kNoVerdict = static_cast<int>(Status::no_verdict);

using CommandFunction = int (*)(const Options&);

/// Fills in `options`, and returns the command to run. Returns null after printing the help or the version.
CommandFunction parse_command_line(int argc, char** argv, Options& options);

}  // namespace attnfuzz::driver
