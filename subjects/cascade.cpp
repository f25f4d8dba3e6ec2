// Cascade attention, as engines run it over a shared prefix. One pass takes all rows over the pages that
// every request starts with, a second takes each request over its remaining keys, and a merge combines them.
#include <algorithm>
#include <cstring>
#include <vector>

#ifndef ATTNFUZZ_SIMT_CPU
#include <cuda_runtime_api.h>
#endif

#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {
namespace {

struct Plan {
  int prefix_pages = 0;
  /// The prefix pass's cu_seqlens_q and number of keys, then each request's remaining keys.
  std::vector<std::int32_t> lengths;
};

/// Offsets into the workspace, which starts with the plan's lengths.
struct Parts {
  std::size_t out_bytes;
  std::size_t lse_bytes;
  std::size_t start;

  Parts(std::size_t batch, std::size_t rows, std::size_t columns)
      : out_bytes(rows * columns * 2), lse_bytes((rows + 3) / 4 * 16), start((batch + 6) / 4 * 16) {}
  std::size_t out(int part) const { return start + part * (out_bytes + lse_bytes); }
  std::size_t lse(int part) const { return out(part) + out_bytes; }
};

AttnfuzzStatus setup(const AttnfuzzCapacities* most, void** state, std::size_t* workspace_bytes,
                     AttnfuzzReason* /*reason*/) {
  *workspace_bytes =
      Parts(most->batch, static_cast<std::size_t>(most->total_q) * most->q_heads, most->v_size).out(2);
  *state = new Plan;
  return ATTNFUZZ_OK;
}

/// Counts the leading pages that all requests share, and that end before any request's first query token.
int common_pages(const AttnfuzzCall& call, const AttnfuzzHostIndices& host) {
  const std::int64_t batch = call.seqused_k.shape[0];
  std::int64_t pages = batch == 0 ? 0 : call.block_table.shape[1];
  for (std::int64_t b = 0; b < batch; ++b) {
    const int context = std::max(host.seqused_k[b] - (host.cu_seqlens_q[b + 1] - host.cu_seqlens_q[b]), 0);
    const std::int32_t* row = host.block_table + b * call.block_table.strides[0];
    pages =
        std::mismatch(row, row + std::min(pages, context / call.k.shape[1]), host.block_table).first - row;
  }
  return static_cast<int>(pages);
}

AttnfuzzStatus plan(void* state, const AttnfuzzCall* call, const AttnfuzzHostIndices* host,
                    AttnfuzzReason* reason) {
  if (call->block_table.data == nullptr)
    return attnfuzz_because(reason, ATTNFUZZ_REFUSED, "only pages can be shared");
  Plan& planned = *static_cast<Plan*>(state);
  planned.prefix_pages = common_pages(*call, *host);
  const auto keys = static_cast<std::int32_t>(planned.prefix_pages * call->k.shape[1]);
  planned.lengths = {0, static_cast<std::int32_t>(call->q.shape[0]), keys};
  for (std::int64_t b = 0; b < call->seqused_k.shape[0]; ++b)
    planned.lengths.push_back(host->seqused_k[b] - keys);
  const std::size_t bytes = planned.lengths.size() * sizeof(std::int32_t);
#ifdef ATTNFUZZ_SIMT_CPU
  std::memcpy(call->workspace, planned.lengths.data(), bytes);
#else
  const cudaError_t copied = cudaMemcpyAsync(call->workspace, planned.lengths.data(), bytes,
                                             cudaMemcpyHostToDevice, static_cast<cudaStream_t>(call->stream));
  if (copied != cudaSuccess) return attnfuzz_because(reason, ATTNFUZZ_FAILED, cudaGetErrorString(copied));
#endif
  return ATTNFUZZ_OK;
}

/// Points the pass's output and log-sum-exp at its part of the workspace.
kernels::Partial redirect(kernels::Arguments& pass, int part) {
  const Parts parts(pass.batch, static_cast<std::size_t>(pass.total_q) * pass.q_heads, pass.v_size);
  auto* workspace = static_cast<std::byte*>(pass.workspace);
  pass.out = {workspace + parts.out(part), std::int64_t{pass.q_heads} * pass.v_size, pass.v_size};
  pass.lse = {reinterpret_cast<float*>(workspace + parts.lse(part)), pass.total_q};
  return {{pass.out.data, pass.out.token_stride, pass.out.head_stride}, {pass.lse.data, pass.total_q}};
}

kernels::Status run_passes(const kernels::Arguments& whole, int prefix_pages) {
  if (whole.top_left || whole.window_left >= 0 || whole.window_right >= 0 || whole.temperature_len > 0 ||
      whole.alibi_slopes.data != nullptr) {
    return {kernels::Status::Code::refused, "the pass over the prefix does not know the rows' positions"};
  }
  const auto* lengths = static_cast<const std::int32_t*>(whole.workspace);
  kernels::Arguments prefix = whole;
  kernels::Arguments rest = whole;
  const kernels::MergeArguments merging{whole.dtype,  whole.dtype,         whole.total_q,     whole.q_heads,
                                        whole.v_size, redirect(prefix, 0), redirect(rest, 1), whole.out,
                                        whole.lse,    whole.stream};
  prefix.batch = 1;
  prefix.cu_seqlens_q = lengths;
  prefix.seqused_k = lengths + 2;
  prefix.max_seqlen_q = whole.total_q;
  prefix.causal = false;
  prefix.sinks = nullptr;
  rest.seqused_k = lengths + 3;
  rest.block_table.data += prefix_pages;
  for (kernels::Arguments pass : {prefix, rest}) {
    pass.workspace = nullptr;  // The workspace holds the lengths and the partial results.
    if (kernels::Status status = kernels::prefill(pass); !status.ok()) return status;
  }
  return kernels::merge(merging);
}

AttnfuzzStatus run_plan(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  return status_of(run_passes(arguments_of(*call), static_cast<const Plan*>(state)->prefix_pages), reason);
}

}  // namespace

const AttnfuzzSubject* cascade() {
  static const std::string text = paged_contract(
      R"("causal", "scale", "softcap", "sinks", "gqa", "lse", "paged")",
      kTensorCoreFields +
          std::string(
              R"("arithmetic": ["narrow_partials"], "keys_per_partial": 16777216, "bitwise": ["repeat"])"));
  static const AttnfuzzSubject entry = [] {
    AttnfuzzSubject made = subject(
        "cascade", "prefill over a shared prefix and over each request's rest, merged", text, run_plan);
    made.setup = setup;
    made.plan = plan;
    made.teardown = [](void* state) { delete static_cast<Plan*>(state); };
    return made;
  }();
  return &entry;
}

}  // namespace attnfuzz::subjects
