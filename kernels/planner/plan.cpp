#include <algorithm>
#include <numeric>

#include "checks.hpp"

namespace attnfuzz::kernels {
namespace {

std::vector<std::int32_t> gather(Ints values, Ints order) {
  std::vector<std::int32_t> result(order.size());
  for (std::size_t slot = 0; slot < order.size(); ++slot) result[slot] = values[order[slot]];
  return result;
}

}  // namespace

Expected<BatchPlan> plan_batch(const Schedule& schedule, const SplitRules& rules, bool reorder, Ints cuts) {
  if (Status status = planning::check_schedule(schedule, rules.threshold); !status.ok()) return {status};
  BatchPlan plan;
  if (reorder) {
    plan.order = reorder_batch(schedule, rules.threshold).value;
  } else {
    plan.order.resize(schedule.scheduled.size());
    std::iota(plan.order.begin(), plan.order.end(), 0);
  }
  plan.moved = !std::ranges::is_sorted(plan.order);

  const std::vector<std::int32_t> q_lens = gather(schedule.scheduled, plan.order);
  const std::vector<std::int32_t> computed = gather(schedule.computed, plan.order);
  const std::vector<std::int32_t> prompt = gather(schedule.prompt, plan.order);
  const Schedule ordered{q_lens, computed, prompt, schedule.padding_tokens};
  plan.split = split_batch(ordered, rules).value;
  plan.three_way = split_three_ways(ordered, rules.threshold).value;

  std::vector<std::int32_t> kv_lens = computed;
  for (std::size_t i = 0; i < kv_lens.size(); ++i) kv_lens[i] += q_lens[i];
  Expected<std::vector<MicroBatch>> cut = cut_batch(q_lens, kv_lens, cuts, schedule.padding_tokens);
  if (!cut.ok()) return {cut.status};
  plan.micro_batches = std::move(cut.value);
  return {{}, std::move(plan)};
}

}  // namespace attnfuzz::kernels
