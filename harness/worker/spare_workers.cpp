#include "harness/worker/spare_workers.hpp"

#include <atomic>
#include <future>
#include <utility>

namespace attnfuzz {

SpareWorkers::SpareWorkers(const Subject& subject, WorkerSettings settings) {
  const int count = std::exchange(settings.standbys, 0);
  // One spare worker would be no faster than the caller's own.
  for (int i = 0; i < count && count > 1; ++i) workers_.emplace_back(subject, settings);
}

std::vector<bool> SpareWorkers::passes(std::span<const Case> cases, std::size_t first, double patience) {
  std::vector<char> passed(cases.size());
  std::atomic<std::size_t> next = first;
  const auto work = [&](Worker& worker) {
    for (std::size_t i = next++; i < cases.size(); i = next++) {
      const Outcome outcome = worker.run(cases[i], patience);
      passed[i] = outcome.failure ? 0 : 1;
      if (outcome.ends_worker()) return;
    }
  };
  std::vector<std::future<void>> jobs;
  jobs.reserve(workers_.size());
  for (Worker& worker : workers_) jobs.push_back(std::async(std::launch::async, work, std::ref(worker)));
  for (std::future<void>& job : jobs) job.get();
  return {passed.begin(), passed.end()};
}

}  // namespace attnfuzz
