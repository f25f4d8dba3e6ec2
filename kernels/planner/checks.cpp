#include "checks.hpp"

#include <numeric>

namespace attnfuzz::kernels::planning {

using std::to_string;

Status refuse(std::string reason) { return {Status::Code::refused, std::move(reason)}; }

Status refuse_entry(const char* name, std::size_t index, std::int64_t value, const std::string& complaint) {
  return refuse(name + ("[" + to_string(index)) + "] is " + to_string(value) + ", " + complaint);
}

Status check_at_least(const char* name, std::int64_t value, std::int64_t least) {
  if (value >= least) return {};
  return refuse(name + (" is " + to_string(value)) + ", below " + to_string(least));
}

Status check_lengths(const char* name, Ints lengths, std::size_t requests) {
  if (lengths.size() != requests || requests > INT32_MAX)
    return refuse(name + (" has " + to_string(lengths.size())) + " entries for a batch of " +
                  to_string(requests));
  for (std::size_t i = 0; i < requests; ++i) {
    if (lengths[i] < 0) return refuse_entry(name, i, lengths[i], "below 0");
  }
  return {};
}

Status check_tokens(const char* name, Ints q_lens, int padding_tokens) {
  if (Status status = check_lengths(name, q_lens, q_lens.size()); !status.ok()) return status;
  const std::int64_t tokens = std::accumulate(q_lens.begin(), q_lens.end(), std::int64_t{padding_tokens});
  if (tokens > INT32_MAX)
    return refuse(name + (" and the padding come to " + to_string(tokens)) + " tokens, past 2^31 - 1");
  return check_at_least("padding_tokens", padding_tokens, 0);
}

Status check_starts(const char* name, Ints starts) {
  if (starts.empty()) return refuse(name + std::string(" is empty, but needs one entry more than the batch"));
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const int least = i == 0 ? 0 : starts[i - 1];
    if (starts[i] < least) return refuse_entry(name, i, starts[i], "below " + to_string(least));
  }
  return {};
}

Status check_schedule(const Schedule& schedule, int threshold) {
  const std::size_t requests = schedule.scheduled.size();
  if (Status status = check_tokens("scheduled", schedule.scheduled, schedule.padding_tokens); !status.ok())
    return status;
  if (Status status = check_lengths("computed", schedule.computed, requests); !status.ok()) return status;
  if (Status status = check_lengths("prompt", schedule.prompt, requests); !status.ok()) return status;
  for (std::size_t i = 0; i < requests; ++i) {
    if (schedule.computed[i] > INT32_MAX - schedule.scheduled[i])
      return refuse_entry("computed", i, schedule.computed[i], "which takes kv_len past 2^31 - 1");
  }
  return check_at_least("threshold", threshold, 1);
}

int sum_of(Ints q_lens) { return std::accumulate(q_lens.begin(), q_lens.end(), 0); }

}  // namespace attnfuzz::kernels::planning
