#include "harness/attention/judging.hpp"

#include <algorithm>

#include "harness/attention/cuda_values.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

// Multiply-adds that an oracle spends on one call before it samples rows: a few seconds' worth at most.
constexpr std::int64_t kExactBudget = std::int64_t{1} << 26U;
constexpr std::int64_t kCpuBudget = std::int64_t{1} << 30U;
constexpr std::int64_t kChosenGpuBudget = std::int64_t{1} << 38U;
constexpr std::int64_t kForcedGpuBudget = std::int64_t{1} << 42U;

/// Less is done on a core before a GPU that other workers share has had its turn.
constexpr double kWorthTheGpu = 0x1p26;

}  // namespace

RowSample rows_for_host(const Call& call, const LogicalOutputs& outputs, const oracle::Method& method) {
  return rows_to_judge(call, outputs,
                       method.precision == oracle::Precision::exact ? kExactBudget : kCpuBudget);
}

Judgement judge_call(const Call& call, const Semantics& semantics, const LogicalInputs& inputs,
                     const LogicalOutputs& outputs, const oracle::Method& method, bool gpu_at_hand) {
  const auto requests = views_of(call, inputs);
  const auto results = views_of(call, outputs);
  const auto on_gpu = [&](const RowSample& sample) -> Judgement {
    return {sample, oracle::judge({semantics, requests, sample.rows}, results,
                                  {oracle::Precision::gpu, method.threads})};
  };
  if (method.precision == oracle::Precision::gpu)
    return on_gpu(rows_to_judge(call, outputs, kForcedGpuBudget));

  const RowSample sample = rows_for_host(call, outputs, method);
  const oracle::Problem problem{semantics, requests, sample.rows};
  if (method.precision == oracle::Precision::fp64 && gpu_at_hand &&
      oracle::pays_on_gpu(problem, kWorthTheGpu)) {
    try {
      return on_gpu(rows_to_judge(call, outputs, kChosenGpuBudget));
    } catch (const Error&) {
      // The subject may hold all of its memory.
      recover_gpu();
    }
  }
  return {sample, oracle::judge(problem, results, method)};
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
