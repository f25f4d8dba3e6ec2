#include <algorithm>
#include <attnfuzz/kernels/planner.hpp>

#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {
namespace {

AttnfuzzPart part_of(kernels::Part part) { return {part.requests, part.tokens}; }

void list_pieces(const std::vector<kernels::MicroBatch>& micro_batches, AttnfuzzSplit& answer) {
  for (int number = 0; number < std::ssize(micro_batches); ++number) {
    const kernels::MicroBatch& micro = micro_batches[number];
    for (int i = 0; i < std::ssize(micro.q_lens) && answer.piece_count < answer.piece_capacity; ++i) {
      if (micro.q_lens[i] != 0)
        answer.pieces[answer.piece_count++] = {number, micro.requests.begin + i, micro.q_lens[i],
                                               micro.kv_lens[i]};
    }
  }
}

AttnfuzzStatus split(const AttnfuzzBatch* batch, AttnfuzzSplit* answer, AttnfuzzReason* reason) {
  const auto count = static_cast<std::size_t>(batch->requests);
  const auto planned = kernels::plan_batch(
      {{batch->scheduled, count}, {batch->computed, count}, {batch->prompt, count}, batch->padding_tokens},
      {batch->threshold, batch->uniform != 0, batch->short_extends_as_decodes != 0}, batch->reorder != 0,
      {batch->cuts, static_cast<std::size_t>(batch->cut_count)});
  if (!planned.ok()) return status_of(planned.status, reason);
  const kernels::BatchPlan& plan = planned.value;
  std::copy_n(plan.order.begin(), std::min(count, plan.order.size()), answer->order);
  answer->decodes = part_of(plan.split.decodes);
  answer->prefills = part_of(plan.split.prefills);
  answer->has_three_way = 1;
  answer->three_way[0] = part_of(plan.three_way.decodes);
  answer->three_way[1] = part_of(plan.three_way.extends);
  answer->three_way[2] = part_of(plan.three_way.prefills);
  list_pieces(plan.micro_batches, *answer);
  return ATTNFUZZ_OK;
}

}  // namespace

const AttnfuzzSubject* planner() {
  static const AttnfuzzSubject entry{.abi_major = ATTNFUZZ_ABI_MAJOR,
                                     .abi_minor = ATTNFUZZ_ABI_MINOR,
                                     .name = "planner",
                                     .summary = "the batch planner: reordering, splits and micro-batches",
                                     .device = ATTNFUZZ_CPU,
                                     .split = split};
  return &entry;
}

}  // namespace attnfuzz::subjects
