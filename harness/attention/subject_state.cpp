#include "harness/attention/subject_state.hpp"

#include <fmt/format.h>

#include "problem/attention/shapes.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {
namespace {

constexpr std::size_t kMaxWorkspace = std::size_t{1} << 36U;

AttnfuzzCapacities capacities_of(std::span<const Call> calls) {
  const Extents extents = extents_of(calls);
  AttnfuzzCapacities most{.batch = static_cast<std::int32_t>(extents.batch),
                          .max_seqlen_q = extents.max_q_len,
                          .max_seqlen_k = extents.max_kv_len};
  for (const Call& call : calls) {
    most.total_q = std::max(most.total_q, static_cast<std::int32_t>(packed_rows(call.placement, extents)));
    most.total_k =
        std::max(most.total_k, static_cast<std::int32_t>(extents.kv_rows + call.placement.spare_tokens));
    most.q_heads = std::max(most.q_heads, call.heads.q);
    most.kv_heads = std::max(most.kv_heads, call.heads.kv);
    most.qk_size = std::max(most.qk_size, call.heads.qk_size);
    most.v_size = std::max(most.v_size, call.heads.v_size);
    most.num_splits = std::max(most.num_splits, call.placement.splits);
  }
  return most;
}

}  // namespace

SubjectState::SubjectState(Session& session, std::span<const Call> calls, const Contract& contract)
    : session_(session), zeroes_workspace_(contract.zeroed_workspace) {
  // A subject cannot tell the form of its tensors, so the harness refuses another form on its behalf.
  for (const Call& call : calls) {
    if (call.placement.form != contract.form)
      throw SubjectFault{Fault::refusal, *violation(contract, {{call}})};
  }
  const AttnfuzzSubject& subject = session.subject;
  if (subject.setup != nullptr) {
    const AttnfuzzCapacities capacities = capacities_of(calls);
    session_.on_entry(session_.call);
    invoke("setup",
           [&](auto* reason) { return subject.setup(&capacities, &state_, &workspace_bytes_, reason); });
    session_.device.download({});
    session_.on_entry(kInHarness);
  }
  if (subject.teardown != nullptr) session_.teardown = std::bind_front(subject.teardown, state_);
  if (workspace_bytes_ == 0) return;
  if (workspace_bytes_ > kMaxWorkspace)
    throw Error(fmt::format("the subject asks for {} bytes of workspace", workspace_bytes_));
  const Placement& placement = calls.front().placement;
  const std::int64_t bytes = round_up(static_cast<std::int64_t>(workspace_bytes_), 256);
  workspace_ = session_.arena.reserve("workspace", bytes, placement.guard);
  session_.device.select(placement.launch);
  // Bytes of 0xff are NaN in every float type, and -1 as an integer.
  session_.device.fill(workspace_, std::byte{0xff}, bytes);
}

Steps SubjectState::steps_for(AttnfuzzCall& arguments, const AttnfuzzHostIndices& host, Launch launch,
                              const char* run_name) const {
  const AttnfuzzSubject& subject = session_.subject;
  arguments.workspace = workspace_;
  arguments.workspace_bytes = workspace_bytes_;
  arguments.stream = session_.device.select(launch);
  Steps steps{[&, run_name] {
    invoke(run_name, [&](auto* reason) { return subject.run(state_, &arguments, reason); });
  }};
  if (subject.plan != nullptr) {
    steps.plan = [&, host] {
      invoke("plan", [&](auto* reason) { return subject.plan(state_, &arguments, &host, reason); });
    };
  }
  if (zeroes_workspace_ && workspace_ != nullptr)
    steps.before_upload = [this] { session_.device.fill(workspace_, std::byte{0}, workspace_bytes_); };
  return steps;
}

}  // namespace attnfuzz::attention
