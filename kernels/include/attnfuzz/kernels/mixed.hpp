// Attention over a batch of decodes and prefills in any order, each on the kernel that suits it. Nothing is
// copied: a launch takes a run of consecutive requests in place. See docs/batch-splitting.md.
#pragma once

#include "attnfuzz/kernels/planner.hpp"

namespace attnfuzz::kernels {

struct MixedOptions {
  int threshold = 1;  ///< Requests with at most this many rows are decodes.
  /// A reordered batch has one run of decodes. If there are more than this, those with the most keys go to
  /// `decode`, and the others to `prefill` along with their neighbours.
  int max_decode_runs = 4;
  /// Without this, a captured graph is right only while no request's lengths change. With it, launches are
  /// sized by the upper bounds in Arguments, and the graph stays right for any lengths within those. Each
  /// request then stays on the kernel that it had at capture, which can cost only speed and batch invariance.
  bool lengths_may_change = false;
};

/// Consecutive requests for one kernel, with the bounds of Arguments as they hold for these alone.
struct MixedRun {
  Range requests;
  bool decodes = false;
  int total_q = 0;
  int max_seqlen_q = 0;
  int max_seqlen_k = 0;
};

struct MixedPlan {
  std::vector<MixedRun> runs;  ///< They cover the batch, in order.
  bool lengths_may_change = false;
  bool routes_every_decode = true;  ///< `mixed` refuses batch_invariant without it.
};

/// Takes copies in host memory of cu_seqlens_q, [batch + 1], and of each request's number of keys, [batch].
Expected<MixedPlan> plan_mixed(Ints cu_seqlens_q, Ints kv_lens, const MixedOptions& options = {});

#ifdef ATTNFUZZ_SIMT_CPU
inline namespace on_cpu {
#else
inline namespace on_cuda {
#endif

/// Takes what `prefill` takes, `decode`'s workspace, and a plan for the same lengths. It only launches, and
/// never waits.
[[nodiscard]] Status mixed(const Arguments& arguments, const MixedPlan& plan);

/// Serves every plan for every call within `capacities`, of which it reads what `workspace_size` reads.
std::size_t mixed_workspace_size(const Arguments& capacities);

}  // inline namespace
}  // namespace attnfuzz::kernels
