// Has a Python worker write a script for a finding, and runs it once.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/worker/worker.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz::driver {

struct Script {
  std::string text;
  bool shows_fault = false;  ///< It ran once, and failed for the finding's reason.
  std::vector<std::string> versions;
};

/// Returns the shortest script that shows the finding, or else the one that rebuilds its case exactly. There
/// is none for a subject that is untrusted or not Python, or for a loss of accuracy, which no single element
/// shows. Throws an Error.
std::optional<Script> standalone_script(const Subject& subject, const Finding& finding);

}  // namespace attnfuzz::driver
