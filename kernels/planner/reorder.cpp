// Sorts a batch by kind while moving few requests, since an engine copies the state of each that moves.
#include <algorithm>
#include <numeric>

#include "checks.hpp"

namespace attnfuzz::kernels {
namespace {

enum class Kind { decode, short_extend, long_extend, prefill };

Kind kind_of(const Schedule& schedule, std::size_t i, int threshold) {
  if (schedule.scheduled[i] == 0 || schedule.computed[i] == 0) return Kind::prefill;
  if (schedule.scheduled[i] > threshold) return Kind::long_extend;
  return schedule.in_prompt(i) ? Kind::short_extend : Kind::decode;
}

}  // namespace

Expected<std::vector<std::int32_t>> reorder_batch(const Schedule& schedule, int threshold) {
  if (Status status = planning::check_schedule(schedule, threshold); !status.ok()) return {status};
  std::vector<Kind> kinds(schedule.scheduled.size());
  for (std::size_t i = 0; i < kinds.size(); ++i) kinds[i] = kind_of(schedule, i, threshold);
  std::vector<Kind> regions = kinds;
  std::ranges::sort(regions);

  std::vector<std::int32_t> vacated;
  for (std::size_t slot = 0; slot < kinds.size(); ++slot) {
    if (kinds[slot] != regions[slot]) vacated.push_back(static_cast<std::int32_t>(slot));
  }
  std::vector<std::int32_t> movers = vacated;
  std::ranges::sort(movers, {}, [&](std::int32_t i) { return std::pair(kinds[i], i); });

  std::vector<std::int32_t> order(kinds.size());
  std::iota(order.begin(), order.end(), 0);
  for (std::size_t i = 0; i < movers.size(); ++i) order[vacated[i]] = movers[i];
  return {{}, std::move(order)};
}

}  // namespace attnfuzz::kernels
