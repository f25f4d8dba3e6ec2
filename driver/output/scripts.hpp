// Has a Python worker write a script for a finding, and runs it once.
#pragma once

#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "harness/worker/worker.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz::driver {

struct Script {
  std::string text;
  bool has_run = false;
  bool shows_fault = false;  ///< It ran once, and failed for the finding's reason.
  std::vector<std::string> versions;
};

/// Writes the scripts of one subject's findings, each of them once. Any thread may use it.
class Scripts {
 public:
  explicit Scripts(const Subject& subject) : subject_(subject) {}

  /// Returns the shortest script that shows the finding, or else the one that rebuilds its case exactly.
  /// There is none for a subject that is untrusted or not Python, or for a loss of accuracy, which no single
  /// element shows. Throws an Error.
  std::optional<Script> of(const Finding& finding);

 private:
  const Subject& subject_;
  std::mutex mutex_;
  std::map<std::string, std::shared_future<Script>> by_request_;
};

}  // namespace attnfuzz::driver
