// Accounts for a run's wall time, for --profile. Any thread may use these.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "support/stopwatch.hpp"

namespace attnfuzz {

enum class Activity { import, compilation, kernel, oracle, shrinking, rest };
constexpr auto names(Activity) {
  return std::array{"import", "compilation", "kernel", "oracle", "shrinking", "rest"};
}

/// Charges all the wall time of its life to one activity, including what this thread has workers do.
class ProfiledPhase {
 public:
  /// Without an activity nothing is charged, which suits work that another phase waits for.
  explicit ProfiledPhase(std::optional<Activity> activity = std::nullopt);
  ProfiledPhase(const ProfiledPhase&) = delete;
  ProfiledPhase& operator=(const ProfiledPhase&) = delete;
  ~ProfiledPhase();

 private:
  std::optional<Activity> activity_;
  Stopwatch watch_;
};

/// Workers run in parallel, so the wall time outside the phases is divided in proportion to these seconds.
void add_worker_time(Activity activity, double seconds);

/// Returns a line with the time since the program started, and its parts.
std::string profile_text();

}  // namespace attnfuzz
