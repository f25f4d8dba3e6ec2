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

bool SpareWorkers::are_worthwhile() const {
  constexpr double kSlowCallSeconds = 4;
  return !workers_.empty() && *workers_.front().subject().slowest > kSlowCallSeconds;
}

void SpareWorkers::for_each(std::size_t count, const std::function<void(Worker&, std::size_t)>& work) {
  std::atomic<std::size_t> next = 0;
  const auto take_turns = [&](Worker& worker) {
    for (std::size_t i = next++; i < count; i = next++) work(worker, i);
  };
  std::vector<std::future<void>> jobs;
  jobs.reserve(workers_.size());
  for (Worker& worker : workers_)
    jobs.push_back(std::async(std::launch::async, take_turns, std::ref(worker)));
  for (std::future<void>& job : jobs) job.get();
}

std::vector<Outcome> SpareWorkers::run_fresh(std::span<const Case> cases, double patience) {
  std::vector<Outcome> outcomes(cases.size());
  for_each(cases.size(), [&](Worker& worker, std::size_t i) {
    worker.stop();
    outcomes[i] = worker.run(cases[i], patience);
  });
  return outcomes;
}

std::vector<bool> SpareWorkers::passes(std::span<const Case> cases, std::size_t first, double patience) {
  std::vector<char> passed(cases.size());
  std::atomic<bool> has_crashed = false;
  for_each(cases.size() - first, [&](Worker& worker, std::size_t i) {
    if (has_crashed) return;
    const Outcome outcome = worker.run(cases[first + i], patience);
    passed[first + i] = outcome.failure ? 0 : 1;
    if (outcome.ends_worker()) has_crashed = true;
  });
  return {passed.begin(), passed.end()};
}

}  // namespace attnfuzz
