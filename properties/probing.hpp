#pragma once

#include <string>
#include <vector>

#include "problem/case.hpp"

namespace attnfuzz {

/// What probing learns besides the contract.
struct ProbingNotes {
  /// The calls within that contract that the subject took and failed. The run must report them, because a
  /// short run may never draw a similar case.
  std::vector<Case> failed;
  std::vector<std::string> remarks;
};

}  // namespace attnfuzz
