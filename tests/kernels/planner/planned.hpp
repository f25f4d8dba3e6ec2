// The planner's answer to a split case, in the form that the model judges.
#pragma once

#include "attnfuzz/kernels/planner.hpp"
#include "problem/planner/case.hpp"
#include "support/error.hpp"

namespace attnfuzz::kernels::testing {

using planner::SplitPlan;
using planner::SplitRequest;
using Numbers = std::vector<std::int32_t>;

inline SplitPlan planned(const planner::Case& c) {
  Numbers scheduled, computed, prompt;
  for (const SplitRequest& request : c.requests) {
    scheduled.push_back(request.scheduled);
    computed.push_back(request.computed);
    prompt.push_back(request.prompt);
  }
  const auto [status, plan] =
      plan_batch({scheduled, computed, prompt, c.padding_tokens},
                 {c.threshold, c.uniform, c.short_extends_as_decodes}, c.reorder, c.cuts);
  if (!status.ok()) throw Error(status.reason);
  const auto part = [](Part p) { return planner::SplitPart{p.requests, p.tokens}; };
  SplitPlan answer{plan.order, part(plan.split.decodes), part(plan.split.prefills),
                   planner::ThreeWay{part(plan.three_way.decodes), part(plan.three_way.extends),
                                     part(plan.three_way.prefills)}};
  auto& batches = answer.micro_batches.emplace();
  for (const MicroBatch& batch : plan.micro_batches) {
    auto& pieces = batches.emplace_back();
    for (int i = 0; i < std::ssize(batch.q_lens); ++i)
      pieces.push_back({batch.requests.begin + i, batch.q_lens[i], batch.kv_lens[i]});
  }
  return answer;
}

}  // namespace attnfuzz::kernels::testing
