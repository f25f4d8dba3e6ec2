#pragma once

#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "harness/worker/worker.hpp"

namespace attnfuzz {

/// As many workers as the settings have standbys. Their processes start on first use.
class SpareWorkers {
 public:
  SpareWorkers(const Subject& subject, WorkerSettings settings);

  /// Whether the subject's calls have been so slow, as from compiling, that starting more processes pays.
  bool are_worthwhile() const;
  std::size_t size() const { return workers_.size(); }

  /// Calls `work` for each index below `count`, on whichever worker is free. There must be a worker.
  void for_each(std::size_t count, const std::function<void(Worker&, std::size_t)>& work);
  /// Runs each case in a fresh process.
  std::vector<Outcome> run_fresh(std::span<const Case> cases, double patience);

  /// Runs the cases from `first` on in parallel, and returns for every case whether it was seen to pass.
  std::vector<bool> passes(std::span<const Case> cases, std::size_t first, double patience);

 private:
  std::deque<Worker> workers_;
};

}  // namespace attnfuzz
