// Finds where a batch's decodes end and where its prefills start.
#include "split.hpp"

#include <algorithm>

#include "checks.hpp"

namespace attnfuzz::kernels {
namespace planning {
namespace {

/// Whether all requests except padding are equally long. If so, padding does not end the decodes.
bool is_uniform_throughout(Ints q_lens, const SplitRules& rules) {
  const bool single_tokens = rules.threshold == 1 && rules.short_extends_as_decodes;
  return std::ranges::all_of(q_lens, [&](int q) { return q == 0 || q == (single_tokens ? 1 : q_lens[0]); });
}

Part part_of(const Schedule& schedule, std::size_t begin, std::size_t end) {
  const std::size_t requests = schedule.scheduled.size();
  const int padding = begin < end && end == requests ? schedule.padding_tokens : 0;
  return {static_cast<int>(end - begin), sum_of(schedule.scheduled.subspan(begin, end - begin)) + padding};
}

/// An empty batch counts as all decodes.
Part decodes_of(const Schedule& schedule, std::size_t end) {
  return schedule.scheduled.empty() ? Part{0, schedule.padding_tokens} : part_of(schedule, 0, end);
}

}  // namespace

std::size_t leading_decodes(const Schedule& schedule, const SplitRules& rules) {
  const Ints q_lens = schedule.scheduled;
  const bool must_match = rules.uniform && !is_uniform_throughout(q_lens, rules);
  for (std::size_t i = 0; i < q_lens.size(); ++i) {
    if (q_lens[i] > rules.threshold) return i;
    if (must_match && q_lens[i] != q_lens[0]) return i;
    if (!rules.short_extends_as_decodes && schedule.in_prompt(i)) return i;
  }
  return q_lens.size();
}

}  // namespace planning

using namespace planning;

Expected<int> decode_threshold(int base, int speculative_tokens, bool parallel_drafting) {
  if (Status status = check_at_least("base", base, 1); !status.ok()) return {status};
  if (Status status = check_at_least("speculative_tokens", speculative_tokens, 0); !status.ok())
    return {status};
  const std::int64_t rows = 1 + std::int64_t{speculative_tokens} * (parallel_drafting ? 2 : 1);
  if (rows > INT32_MAX) return {refuse("speculative_tokens takes the threshold past 2^31 - 1")};
  return {{}, std::max(base, static_cast<int>(rows))};
}

Expected<TwoWaySplit> split_batch(const Schedule& schedule, const SplitRules& rules) {
  if (Status status = check_schedule(schedule, rules.threshold); !status.ok()) return {status};
  const std::size_t boundary = leading_decodes(schedule, rules);
  return {{}, {decodes_of(schedule, boundary), part_of(schedule, boundary, schedule.scheduled.size())}};
}

Expected<ThreeWaySplit> split_three_ways(const Schedule& schedule, int threshold) {
  if (Status status = check_schedule(schedule, threshold); !status.ok()) return {status};
  const std::size_t requests = schedule.scheduled.size();
  const std::size_t extends = leading_decodes(schedule, {.threshold = threshold});
  std::size_t prefills = extends;
  while (prefills < requests &&
         (schedule.scheduled[prefills] <= threshold || schedule.computed[prefills] > 0))
    ++prefills;
  return {{},
          {decodes_of(schedule, extends), part_of(schedule, extends, prefills),
           part_of(schedule, prefills, requests)}};
}

}  // namespace attnfuzz::kernels
