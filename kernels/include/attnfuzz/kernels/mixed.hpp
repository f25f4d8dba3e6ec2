// Runs a batch of decodes and prefills in any order, each on the kernel that suits it. Nothing is copied:
// each launch covers a run of consecutive requests in place. See docs/reference/planner.md.
#pragma once

#include "attnfuzz/kernels/planner.hpp"

namespace attnfuzz::kernels {

struct MixedOptions {
  int threshold = 1;  ///< Requests with at most this many rows are decodes.
  /// The most launches of `decode`; a reordered batch needs only one. If there are more runs of decodes,
  /// those with the most keys go to `decode`, and the others go to `prefill` along with their neighbours.
  int max_decode_runs = 4;
  /// If false, a captured graph is correct only while no request's lengths change. If true, launches are
  /// sized by the upper bounds in Arguments, and the graph stays correct for any lengths within them. Each
  /// request then keeps the kernel that it had at capture, which affects only speed and batch invariance.
  bool lengths_may_change = false;
};

/// Consecutive requests for one launch, with the upper bounds of Arguments computed for these requests alone.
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
  bool routes_every_decode = true;  ///< If this is false, `mixed` refuses batch_invariant.
};

/// Both spans are in host memory: cu_seqlens_q is [batch + 1], and kv_lens is [batch].
Expected<MixedPlan> plan_mixed(Ints cu_seqlens_q, Ints kv_lens, const MixedOptions& options = {});

#ifdef ATTNFUZZ_SIMT_CPU
inline namespace on_cpu {
#else
inline namespace on_cuda {
#endif

/// Runs `plan`, which must be for the same lengths. The arguments must suit `decode`, with its workspace. If
/// the heads are too large for `prefill`, the prompts go to `decode` too. It launches kernels and never
/// synchronises.
[[nodiscard]] Status mixed(const Arguments& arguments, const MixedPlan& plan);

/// Returns a workspace size that is enough for any plan within `capacities`, read as by `workspace_size`.
std::size_t mixed_workspace_size(const Arguments& capacities);

}  // inline namespace
}  // namespace attnfuzz::kernels
