// Reruns a subject to find out why it fails. See docs/reference/causes.md.
#pragma once

#include "harness/worker/worker.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz {

/// Runs the finding's case with other sizes, without each of its features and, for a wrong value, with probe
/// values. Stores the results in the finding, and returns a remark if an error cut this short.
std::optional<std::string> diagnose(Worker& worker, Finding& finding);

}  // namespace attnfuzz
