#pragma once

#include "driver/options.hpp"

namespace attnfuzz::driver {

inline constexpr int kNoVerdict = 2;

/// Reads the words into `options`, runs the command that they name, and returns its exit code.
int run_command_line(int argc, char** argv, Options& options);

}  // namespace attnfuzz::driver
