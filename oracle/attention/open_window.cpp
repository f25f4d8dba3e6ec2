#include "oracle/attention/open_window.hpp"

#include <algorithm>

#include "oracle/attention/cpu/row_rule.hpp"
#include "oracle/attention/evaluate.hpp"

namespace attnfuzz::oracle {
namespace {

/// Finds the wanted row whose log-sum-exp has the largest ALiBi shift, if any has a shift.
std::optional<RowId> most_shifted_row(const Problem& problem, std::span<const RequestOutputs> outputs) {
  std::optional<RowId> found;
  double most = 0;
  for (const RowRange& range : problem.rows) {
    if (range.begin == range.end || outputs[range.request].lse.data == nullptr) continue;
    for (RowId id{range.request, range.end - 1}; id.head < problem.semantics.heads.q; ++id.head) {
      const RowRule rule = rule_of(problem.semantics, problem.requests[id.request], id);
      if (!rule.keys.empty() && std::abs(rule.lse_shift) > most)
        std::tie(most, found) = std::pair(std::abs(rule.lse_shift), id);
    }
  }
  return found;
}

double lse_error(const Problem& problem, const RowId& id, double got) {
  const RowRange row{id.request, id.row, id.row + 1};
  double error = 0;
  evaluate({problem.semantics, problem.requests, {&row, 1}}, {}, [&](std::span<const RowAnswer> answers) {
    for (const RowAnswer& answer : answers) {
      if (answer.id == id) error = answer.lse.error(got);
    }
  });
  return error;
}

}  // namespace

Problem with_settled_window(const Problem& stated, std::span<const RequestOutputs> outputs) {
  const Options& options = stated.semantics.options;
  const auto covers = [&](const RequestInputs& request) {
    return options.window_left >= request.kv_len &&
           options.window_left >= position(options, request, request.q_len - 1);
  };
  if (stated.semantics.conventions.alibi_shift != AlibiShift::position_without_window ||
      !std::ranges::all_of(stated.requests, covers))
    return stated;
  Problem open = stated;
  open.semantics.options.window_left = -1;
  const std::optional<RowId> id = most_shifted_row(open, outputs);
  if (!id) return stated;
  const double got = outputs[id->request].lse.at(id->row, id->head, 0);
  return lse_error(open, *id, got) < lse_error(stated, *id, got) ? open : stated;
}

}  // namespace attnfuzz::oracle
