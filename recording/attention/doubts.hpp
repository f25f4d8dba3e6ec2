// Some recordings can reasonably be interpreted in two ways. The output is judged under the stricter or more
// usual interpretation. If it fails there but passes under the other, the kernel may be right, so there is no
// verdict.
#pragma once

#include <string>
#include <vector>

#include "recording/attention/recording.hpp"

namespace attnfuzz::recording {

/// Another interpretation of a recording.
struct Doubt {
  /// Completes the sentence "the output is right if", and names the flag that removes the doubt.
  std::string condition;
  Arrangement call;
  Settings settings;
};

std::vector<Doubt> doubts_about(const Recording& recording, const RecordedOutput& output);

}  // namespace attnfuzz::recording
