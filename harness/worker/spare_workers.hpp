#pragma once

#include <deque>
#include <span>
#include <vector>

#include "harness/worker/worker.hpp"

namespace attnfuzz {

/// As many workers as the settings have standbys. Their processes start on first use.
class SpareWorkers {
 public:
  SpareWorkers(const Subject& subject, WorkerSettings settings);

  /// Runs the cases from `first` on in parallel, and returns for every case whether it was seen to pass.
  std::vector<bool> passes(std::span<const Case> cases, std::size_t first, double patience);

 private:
  std::deque<Worker> workers_;
};

}  // namespace attnfuzz
