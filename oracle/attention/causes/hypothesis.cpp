#include "oracle/attention/causes/hypothesis.hpp"

namespace attnfuzz::oracle {

CallUnderHypothesis::CallUnderHypothesis(const Evidence& call, std::span<const std::int64_t> first_rows,
                                         const Hypothesis& hypothesis)
    : hypothesis_(hypothesis),
      first_rows_(first_rows),
      meant_(call.problem.semantics.options),
      semantics_(call.problem.semantics),
      requests_(call.problem.requests) {
  for (const Change& change : hypothesis) {
    if (change.fault->on_call) change.fault->on_call(semantics_);
    if (change.fault->other_inputs < 0) continue;
    other_inputs_ = change.fault->other_inputs;
    requests_ = call.other_inputs[other_inputs_].requests;
  }
}

KeyRange CallUnderHypothesis::keys(const RowId& id) const {
  constexpr std::int64_t kOpen = std::int64_t{1} << 60;
  const Options& options = semantics_.options;
  const RequestInputs& inputs = request(id.request);
  const std::int64_t own = position(options, inputs, id.row);
  const std::int64_t right = options.causal ? 0 : options.window_right;
  Edges edges{options.window_left < 0 ? -kOpen : own - options.window_left, right < 0 ? kOpen : own + right};
  if (options.chunk > 0) edges.in_chunk = own;
  for (const Change& change : hypothesis_) {
    if (change.fault->on_edges) change.fault->on_edges(site(id, change), edges);
  }
  if (edges.in_chunk && options.chunk > 0) {
    if (*edges.in_chunk < 0) return {};
    const std::int64_t start = *edges.in_chunk / options.chunk * options.chunk;
    edges = {std::max(edges.first, start), std::min(edges.last, start + options.chunk - 1)};
  }
  const std::int64_t end = std::clamp<std::int64_t>(edges.last + 1, 0, inputs.kv_len);
  return {std::clamp<std::int64_t>(edges.first, 0, end), end};
}

RowRule CallUnderHypothesis::rule(const RowId& id) const {
  const RequestInputs& inputs = request(id.request);
  RowRule rule = rule_of(semantics_, inputs, id);
  rule.keys = keys(id);
  rule.lse_shift = 0;
  std::int64_t row = id.row;
  const AlibiShift shift = semantics_.conventions.alibi_shift;
  for (const Change& change : hypothesis_) {
    if (change.fault->on_rule) change.fault->on_rule(site(id, change), rule);
    if (change.fault->is_position_shift() &&
        (shift == AlibiShift::position || shift == AlibiShift::position_without_window))
      row += std::llround(change.value);
  }
  // A kernel that reads another KV head takes its descales too.
  if (const Descale taken = inputs.descales.of(rule.kv_head); taken != rule.descale) {
    rule.scale *= double{taken.q} * taken.k / (double{rule.descale.q} * rule.descale.k);
    rule.descale = taken;
  }
  rule.lse_shift += (rule.slope + rule.slope_before_cap) * lse_slopes(semantics_, inputs, row);
  if (rule.slope == 0 && rule.slope_before_cap == 0) rule.alibi_position = 0;
  return rule.keys.empty() ? RowRule{.kv_head = rule.kv_head, .sink = rule.sink} : rule;
}

}  // namespace attnfuzz::oracle
