// The definition in docs/reference/semantics.md, step by step. It shares only the bound's formula with the
// fp64 oracle.
#include "oracle/attention/exact.hpp"

#include "oracle/attention/bound/row_bound.hpp"
#include "oracle/attention/exact_scores.hpp"

namespace attnfuzz::oracle {
namespace {

using multiprecision::position_of;
using multiprecision::Real;

Real in_conventions(Real lse, const Semantics& semantics, const RequestInputs& request, std::int64_t row,
                    double slope) {
  const Options& options = semantics.options;
  if (semantics.conventions.alibi_shift == AlibiShift::position_without_window) {
    if (options.window_left < 0 && (options.causal || options.window_right == 0))
      lse += Real(slope) * position_of(options, request, row);
  } else if (options.causal) {
    switch (semantics.conventions.alibi_shift) {
      case AlibiShift::none:
      case AlibiShift::position_without_window: break;
      case AlibiShift::position: lse += Real(slope) * position_of(semantics.options, request, row); break;
      case AlibiShift::length_difference: lse += Real(slope) * (request.kv_len - request.q_len); break;
      case AlibiShift::row: lse += Real(slope) * row; break;
    }
  }
  return semantics.conventions.lse_base == LseBase::two ? lse / log(Real(2)) : lse;
}

}  // namespace

RowAnswer exact_row(const Problem& problem, const RowId& id, std::vector<Element>& out) {
  using namespace multiprecision;
  const Semantics& semantics = problem.semantics;
  const RequestInputs& request = problem.requests[id.request];
  const int size = semantics.heads.v_size;
  const double slope = request.slopes.empty() ? 0 : request.slopes[id.head];
  const double sink = semantics.options.sinks.empty() ? -kInfinity : semantics.options.sinks[id.head];
  const std::vector<Key> keys = visible_keys(semantics, request, id, slope);
  out.assign(size, Element{});
  if (keys.empty() && sink == -kInfinity) {
    return {id, out, {semantics.conventions.empty_lse == EmptyLse::plus_infinity ? kInfinity : -kInfinity}};
  }

  Real max = sink;
  for (const Key& key : keys) max = std::max(max, key.score);
  std::vector<Real> terms;
  terms.reserve(keys.size());
  Real sum = decay(sink - max);
  for (const Key& key : keys) sum += terms.emplace_back(decay(key.score - max));

  const std::int64_t span = keys.empty() ? 0 : keys.back().index - keys.front().index + 1;
  const double descale = request.descales.of(id.head / semantics.heads.group()).v;
  RowBound bound(setting_of(semantics, request), slope, descale, {span, rounded(max), rounded(log(sum))});
  bound.add_sink(rounded(decay(sink - max) / sum), sink);
  std::vector<Real> value(size);
  std::vector<double> spread(size);
  for (std::size_t n = 0; n < keys.size(); ++n) {
    const std::vector<float> v = vector_at(request.v, keys[n].index, id.head / semantics.heads.group(), size);
    const Real weight = terms[n] / sum;
    const double weight_error = bound.add_key(rounded(weight), rounded(max - keys[n].score),
                                              keys[n].score_error, magnitudes_of(v, request.v.dtype));
    for (int c = 0; c < size; ++c) {
      if (v[c] != 0) value[c] += weight * exactly(v[c]);
      spread[c] += weight_error * std::abs(v[c]);
    }
  }
  if (!keys.empty()) {
    for (int c = 0; c < size; ++c) out[c] = bound.output(rounded(value[c] * descale), spread[c] * descale);
  }
  const Real lse = in_conventions(max + log(sum), semantics, request, id.row, keys.empty() ? 0 : slope);
  return {id, out, bound.lse(rounded(lse)), bound.largest_weight()};
}

}  // namespace attnfuzz::oracle
