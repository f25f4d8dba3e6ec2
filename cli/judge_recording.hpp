#pragma once

#include <string>
#include <vector>

#include "cli/options.hpp"
#include "problem/result.hpp"
#include "recording/files.hpp"
#include "recording/roles.hpp"

namespace attnfuzz::cli {

struct Judged {
  std::string output;  ///< Its name; empty for the one that the file itself calls its output.
  SubjectResult result;
  double work = 0;
};

/// The verdict on each output of one recording. Throws an Error, which does not name the path, if it cannot
/// be read.
std::vector<Judged> judge_recording(const Options& options, const recording::Source& source);

}  // namespace attnfuzz::cli
