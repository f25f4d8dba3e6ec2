// Launches the runs of a mixed batch. They share the workspace, since a stream runs them one after another.
#include "attnfuzz/kernels/mixed.hpp"

#include "refusals.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

template <class T>
void skip(const T*& array, int64_t elements) {
  if (array != nullptr) array += elements;
}

/// cu_seqlens index the whole tensors, so only the arrays that are indexed by request need an offset.
Arguments arguments_of(Arguments args, const MixedRun& run, bool lengths_may_change) {
  const int first = run.requests.begin;
  args.batch = run.requests.end - first;
  skip(args.cu_seqlens_q, first);
  skip(args.cu_seqlens_k, first);
  skip(args.seqused_k, first);
  skip(args.block_table.data, first * args.block_table.request_stride);
  skip(args.alibi_slopes.data, first * args.alibi_slopes.request_stride);
  skip(args.tree_mask.data, first * args.tree_mask.request_stride);
  for (Descale* descale : {&args.q_descale, &args.k_descale, &args.v_descale})
    skip(descale->data, first * descale->request_stride);
  if (lengths_may_change) return args;
  args.total_q = run.total_q;
  args.max_seqlen_q = run.max_seqlen_q;
  args.max_seqlen_k = run.max_seqlen_k;
  return args;
}

/// `decode` takes any number of rows, so it also gets the prompts whose heads are too large for `prefill`.
bool goes_to_decode(const Arguments& args, const MixedRun& run) {
  return run.decodes || args.qk_size > kPrefillHeads.qk || args.v_size > kPrefillHeads.v;
}

bool within(int value, int most) { return value >= 0 && value <= most; }

Status check_plan(const Arguments& args, const MixedPlan& plan) {
  const auto refuse = [](const char* reason) { return Status{Status::Code::refused, reason}; };
  int covered = 0;
  for (const MixedRun& run : plan.runs) {
    if (run.requests.begin != covered || run.requests.end <= covered)
      return refuse("plan has runs out of order");
    covered = run.requests.end;
    if (!within(run.total_q, args.total_q) || !within(run.max_seqlen_q, args.max_seqlen_q) ||
        !within(run.max_seqlen_k, args.max_seqlen_k))
      return refuse("plan has lengths past total_q, max_seqlen_q or max_seqlen_k");
  }
  if (covered != args.batch) return refuse("plan is for another batch size");
  if (args.batch_invariant && !plan.routes_every_decode)
    return refuse("batch_invariant needs every decode on one kernel: reorder, or raise max_decode_runs");
  return {};
}

/// Checks every run before the first launch, so that a refused call leaves the output untouched.
Status check_mixed(const Arguments& args, const MixedPlan& plan) {
  if (Status status = check_for_tensor_cores(args, kDecodeHeads); !status.ok()) return status;
  if (Status status = check_plan(args, plan); !status.ok() || has_no_rows(args)) return status;
  std::size_t bytes = 0;
  for (const MixedRun& run : plan.runs) {
    if (goes_to_decode(args, run))
      bytes = greater(bytes, workspace_size(arguments_of(args, run, plan.lengths_may_change)));
  }
  return check_workspace(args, bytes);
}

}  // namespace
}  // namespace detail

Status mixed(const Arguments& arguments, const MixedPlan& plan) {
  using namespace detail;
  if (Status status = check_mixed(arguments, plan); !status.ok() || has_no_rows(arguments)) return status;
  for (const MixedRun& run : plan.runs) {
    const Arguments part = arguments_of(arguments, run, plan.lengths_may_change);
    if (Status status = goes_to_decode(part, run) ? decode(part) : prefill(part); !status.ok()) return status;
  }
  return {};
}

std::size_t mixed_workspace_size(const Arguments& capacities) { return workspace_size(capacities); }

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
