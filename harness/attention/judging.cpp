#include "harness/attention/judging.hpp"

#include <algorithm>
#include <cmath>

#include "harness/attention/cuda_values.hpp"
#include "oracle/attention/key_statistics.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

// An oracle samples rows if a call needs more multiply-adds than these, which take a few seconds at most.
constexpr std::int64_t kExactBudget = std::int64_t{1} << 26U;
constexpr std::int64_t kCpuBudget = std::int64_t{1} << 30U;
constexpr std::int64_t kStatisticsBudget = std::int64_t{1} << 28U;
constexpr std::int64_t kGpuBudget = std::int64_t{1} << 42U;

/// Below this many multiply-adds, one core finishes before a GPU that other workers share would be free.
constexpr double kWorthTheGpu = 0x1p26;

/// Whether this is the last index that fits a narrow integer type, or the first that does not.
bool at_integer_edge(std::int64_t index) {
  const auto at = [&](std::int64_t edge) { return index == edge - 1 || index == edge; };
  return at(1 << 8) || at(1 << 15) || at(1 << 16) || at(1 << 17);
}

bool is_suspect(const Call& call, const LogicalOutputs& outputs, std::int64_t token) {
  const TensorView out = outputs.out.from(token);
  for (int head = 0; head < call.heads.q; ++head) {
    if (!outputs.lse.empty() && std::isnan(outputs.lse.from(token).at(0, head, 0))) return true;
    for (int column = 0; column < call.heads.v_size; ++column) {
      if (!std::isfinite(out.at(0, head, column))) return true;
    }
  }
  return false;
}

}  // namespace

RowSample rows_to_judge(const Call& call, const LogicalOutputs& outputs, std::int64_t budget) {
  double work = 0;
  for (const Request& request : call.requests) work += static_cast<double>(request.q_len) * request.kv_len;
  const double share = static_cast<double>(budget) /
                       std::max(1.0, work * call.heads.q * (call.heads.qk_size + call.heads.v_size));

  RowSample sample{.complete = share >= 1};
  const std::int64_t batch = std::ssize(call.requests);
  constexpr std::int64_t kRequestsWithEdges = 16;
  bool have_suspect = false;
  std::int64_t token = 0;
  for (std::int64_t r = 0; r < batch; ++r) {
    const Request& request = call.requests[r];
    const bool with_edges = r < kRequestsWithEdges || r == batch - 1 || at_integer_edge(r);
    for (int row = 0; row < request.q_len; ++row, ++token) {
      const std::uint64_t draw = mix_bits(mix_bits(call.values.seed + 1) + token) >> 11U;
      bool wanted = static_cast<double>(draw) * 0x1p-53 < share || at_integer_edge(token) ||
                    (with_edges && (row == 0 || row == request.q_len - 1 ||
                                    at_integer_edge(request.kv_len - request.q_len + row)));
      if (!wanted && !have_suspect) wanted = have_suspect = is_suspect(call, outputs, token);
      if (!wanted) continue;
      if (sample.rows.empty() || sample.rows.back().request != r || sample.rows.back().end != row)
        sample.rows.push_back({r, row, row});
      ++sample.rows.back().end;
    }
  }
  return sample;
}

RowSample rows_for_host(const Call& call, const LogicalOutputs& outputs, const oracle::Method& method) {
  return rows_to_judge(call, outputs,
                       method.precision == oracle::Precision::exact ? kExactBudget : kCpuBudget);
}

Judgement judge_call(const Call& call, const Semantics& semantics, const LogicalInputs& inputs,
                     const LogicalOutputs& outputs, const oracle::Method& method, bool gpu_at_hand) {
  const auto requests = views_of(call, inputs);
  const auto results = views_of(call, outputs);
  const auto on_gpu = [&](const RowSample& sample) -> Judgement {
    return {sample,
            oracle::judge({semantics, requests, sample.rows}, results,
                          {oracle::Precision::gpu, method.threads, method.is_hurried, method.confirms}),
            true};
  };
  if (method.precision == oracle::Precision::gpu) return on_gpu(rows_to_judge(call, outputs, kGpuBudget));

  if (method.precision == oracle::Precision::fp64 && gpu_at_hand) {
    const RowSample sample = rows_to_judge(call, outputs, kGpuBudget);
    try {
      if (inputs.k.is_on_gpu() || oracle::pays_on_gpu({semantics, requests, sample.rows}, kWorthTheGpu))
        return on_gpu(sample);
    } catch (const Error&) {
      // The subject may hold all of the GPU's memory, so the CPU takes over.
      recover_gpu();
    }
  }
  const RowSample sample = rows_for_host(call, outputs, method);
  return {sample, oracle::judge({semantics, requests, sample.rows}, results, method)};
}

Verdict judge_statistics(const Call& call, const Semantics& semantics, const LogicalInputs& inputs,
                         const LogicalOutputs& outputs, const oracle::Method& method) {
  if (outputs.lse_of_keys.empty() && outputs.max_logits.empty()) return {};
  std::vector<oracle::KeyStatistics> given;
  std::int64_t token = 0;
  const auto view = [&](const DenseTensor& tensor) {
    return tensor.empty() ? TensorView{} : tensor.from(token);
  };
  for (const Request& request : call.requests) {
    given.push_back({view(outputs.lse_of_keys), view(outputs.max_logits)});
    token += request.q_len;
  }
  return oracle::judge_key_statistics(
      {semantics, views_of(call, inputs), rows_to_judge(call, outputs, kStatisticsBudget).rows}, given,
      method);
}

std::vector<oracle::RowRange> rows_to_explain(const RowSample& for_host, const Verdict& verdict) {
  std::vector<oracle::RowRange> rows = for_host.rows;
  if (!verdict.mismatch) return rows;
  const std::int64_t request = verdict.mismatch->request;
  const std::int64_t row = verdict.mismatch->row;
  const auto next = std::partition_point(rows.begin(), rows.end(), [&](const oracle::RowRange& range) {
    return std::pair(range.request, range.end) <= std::pair(request, row);
  });
  if (next == rows.end() || next->request != request || next->begin > row)
    rows.insert(next, {request, row, row + 1});
  return rows;
}

}  // namespace attnfuzz
