// Asks a live subject why it fails: docs/reference/causes.md.
#pragma once

#include "harness/worker/worker.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz {

/// Runs the finding's case without each of its features and, for a wrong value, longer and with probes. Sets
/// what it learns, and returns a remark if trouble cut that short.
std::optional<std::string> diagnose(Worker& worker, Finding& finding);

}  // namespace attnfuzz
