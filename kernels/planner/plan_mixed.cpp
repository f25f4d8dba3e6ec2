// Decides which requests of a mixed batch go to which kernel.
#include <algorithm>
#include <numeric>

#include "attnfuzz/kernels/mixed.hpp"
#include "checks.hpp"
#include "split.hpp"

namespace attnfuzz::kernels {
namespace {

using namespace planning;

struct DecodeRun {
  Range requests;
  std::int64_t keys = 0;
};

/// Skips runs that hold only padding requests, which are not worth a launch.
std::vector<DecodeRun> find_decode_runs(Ints q_lens, Ints kv_lens, int threshold) {
  std::vector<DecodeRun> runs;
  for (std::size_t begin = 0; begin < q_lens.size();) {
    const std::size_t end = begin + leading_decodes({q_lens.subspan(begin)}, {.threshold = threshold});
    DecodeRun run{{static_cast<int>(begin), static_cast<int>(end)}};
    for (std::size_t i = begin; i < end; ++i) run.keys += q_lens[i] > 0 ? kv_lens[i] : 0;
    if (sum_of(q_lens.subspan(begin, end - begin)) > 0) runs.push_back(run);
    begin = end + 1;
  }
  return runs;
}

void keep_heaviest(std::vector<DecodeRun>& runs, int count) {
  std::ranges::sort(runs, {}, [](const DecodeRun& run) { return std::pair(-run.keys, run.requests.begin); });
  runs.resize(count);
  std::ranges::sort(runs, {}, [](const DecodeRun& run) { return run.requests.begin; });
}

Status check_mixed(Ints cu_seqlens_q, Ints kv_lens, const MixedOptions& options) {
  if (Status status = check_starts("cu_seqlens_q", cu_seqlens_q); !status.ok()) return status;
  if (Status status = check_lengths("kv_lens", kv_lens, cu_seqlens_q.size() - 1); !status.ok()) return status;
  if (Status status = check_at_least("threshold", options.threshold, 1); !status.ok()) return status;
  return check_at_least("max_decode_runs", options.max_decode_runs, 1);
}

}  // namespace

Expected<MixedPlan> plan_mixed(Ints cu_seqlens_q, Ints kv_lens, const MixedOptions& options) {
  if (Status status = check_mixed(cu_seqlens_q, kv_lens, options); !status.ok()) return {status};
  std::vector<std::int32_t> q_lens(kv_lens.size());
  for (std::size_t i = 0; i < q_lens.size(); ++i) q_lens[i] = cu_seqlens_q[i + 1] - cu_seqlens_q[i];
  std::vector<DecodeRun> decodes = find_decode_runs(q_lens, kv_lens, options.threshold);

  MixedPlan plan{.lengths_may_change = options.lengths_may_change,
                 .routes_every_decode = std::ssize(decodes) <= options.max_decode_runs};
  if (!plan.routes_every_decode) keep_heaviest(decodes, options.max_decode_runs);
  int begin = 0;
  const auto add_run_up_to = [&](int end, bool of_decodes) {
    if (end == begin) return;
    plan.runs.push_back({{begin, end},
                         of_decodes,
                         cu_seqlens_q[end],
                         std::ranges::max(Ints(q_lens).subspan(begin, end - begin)),
                         std::ranges::max(kv_lens.subspan(begin, end - begin))});
    begin = end;
  };
  for (const DecodeRun& run : decodes) {
    add_run_up_to(run.requests.begin, false);
    add_run_up_to(run.requests.end, true);
  }
  add_run_up_to(static_cast<int>(q_lens.size()), false);
  return {{}, std::move(plan)};
}

}  // namespace attnfuzz::kernels
