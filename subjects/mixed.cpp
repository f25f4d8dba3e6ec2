#include <attnfuzz/kernels/mixed.hpp>

#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {
namespace {

/// This is the decode threshold of an engine with three speculative tokens.
constexpr int kThreshold = 4;

AttnfuzzStatus setup(const AttnfuzzCapacities* most, void** state, std::size_t* workspace_bytes,
                     AttnfuzzReason* /*reason*/) {
  *workspace_bytes = workspace_for(*most, kernels::mixed_workspace_size);
  *state = new kernels::MixedPlan;
  return ATTNFUZZ_OK;
}

AttnfuzzStatus plan(void* state, const AttnfuzzCall* call, const AttnfuzzHostIndices* host,
                    AttnfuzzReason* reason) {
  const auto batch = static_cast<std::size_t>(call->seqused_k.shape[0]);
  auto planned = kernels::plan_mixed({host->cu_seqlens_q, batch + 1}, {host->seqused_k, batch},
                                     {.threshold = kThreshold, .lengths_may_change = call->in_graph != 0});
  *static_cast<kernels::MixedPlan*>(state) = std::move(planned.value);
  return status_of(planned.status, reason);
}

AttnfuzzStatus run_plan(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  kernels::Arguments arguments = arguments_of(*call);
  arguments.hopper = true;
  return status_of(kernels::mixed(arguments, *static_cast<const kernels::MixedPlan*>(state)), reason);
}

}  // namespace

const AttnfuzzSubject* mixed() {
  static const std::string text =
      tensor_core_contract(R"("splits", "mla_absorbed")", R"("bitwise": ["page_order", "layout"])");
  static const AttnfuzzSubject entry = [] {
    AttnfuzzSubject made =
        subject("mixed", "the planner sending decodes to decode and the rest to prefill", text, run_plan);
    made.setup = setup;
    made.plan = plan;
    made.teardown = [](void* state) { delete static_cast<kernels::MixedPlan*>(state); };
    return made;
  }();
  return &entry;
}

}  // namespace attnfuzz::subjects
