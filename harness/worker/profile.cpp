#include "harness/worker/profile.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <numeric>

namespace attnfuzz {
namespace {

using SecondsByActivity = std::array<std::atomic<double>, names(Activity{}).size()>;

const Stopwatch since_start;
SecondsByActivity in_phases;
SecondsByActivity in_workers;
thread_local int open_phases = 0;

double total_of(const SecondsByActivity& seconds) {
  return std::accumulate(seconds.begin(), seconds.end(), 0.0);
}

}  // namespace

ProfiledPhase::ProfiledPhase(std::optional<Activity> activity) : activity_(activity) { ++open_phases; }

ProfiledPhase::~ProfiledPhase() {
  if (--open_phases == 0 && activity_) in_phases[static_cast<std::size_t>(*activity_)] += watch_.seconds();
}

void add_worker_time(Activity activity, double seconds) {
  if (open_phases == 0) in_workers[static_cast<std::size_t>(activity)] += seconds;
}

std::string profile_text() {
  add_worker_time(Activity::rest, 1e-9);
  const double total = since_start.seconds();
  const double share = std::max(total - total_of(in_phases), 0.0) / total_of(in_workers);
  std::string text = fmt::format("Profile: {:.2f} s in all", total);
  for (std::size_t i = 0; const char* name : names(Activity{})) {
    text += fmt::format(", {} {:.2f}", name, in_phases[i] + share * in_workers[i]);
    ++i;
  }
  return text + '\n';
}

}  // namespace attnfuzz
