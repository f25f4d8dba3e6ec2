// Some recordings can honestly be read in two ways. The output is judged under the stricter or more usual
// one. If it fails there but would pass under the other, the kernel may be right, and so there is no verdict.
#pragma once

#include <string>
#include <vector>

#include "recording/attention/recording.hpp"

namespace attnfuzz::recording {

struct Doubt {
  /// Words that follow "the output is wrong as it was read, but not if". They name the flag that settles it.
  std::string condition;
  Arrangement call;
  Settings settings;
};

std::vector<Doubt> doubts_about(const Recording& recording, const RecordedOutput& output);

}  // namespace attnfuzz::recording
