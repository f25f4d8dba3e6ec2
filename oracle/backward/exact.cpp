// The definition in docs/reference/backward.md, step by step. It shares no code with the fp64 oracle.
#include "oracle/backward/exact.hpp"

#include <map>

#include "oracle/attention/exact_scores.hpp"

namespace attnfuzz::oracle::backward {
namespace {

using multiprecision::decay;
using multiprecision::exactly;
using multiprecision::Real;
using multiprecision::vector_at;

/// The elements of each gradient that some term has reached, by their index.
using ExactSums = std::map<Output, std::map<std::int64_t, Real>>;

std::int64_t cost_of(const Problem& problem, const HeadPlace& place) {
  const Heads& heads = problem.semantics.heads;
  const RequestInputs& request = problem.requests[place.request];
  return request.q_len * heads.group() * request.kv_len * (heads.qk_size + heads.v_size + 64);
}

std::int64_t mask_entry(const Problem& problem, const Bounded& dmask, const RowId& id, std::int64_t key) {
  const MaskSums& summed = *problem.dmask;
  const std::int64_t rows = summed.rows ? 1 : problem.requests.front().q_len;
  return dmask.index((summed.requests ? 0 : id.request) * rows + (summed.rows ? 0 : id.row),
                     summed.heads ? 0 : id.head, summed.keys ? 0 : key);
}

void add_exact_row(const Problem& problem, const HeadPlace& place, const RowId& id, const Gradients& shapes,
                   ExactSums& sums) {
  const Semantics& semantics = problem.semantics;
  const Heads& heads = semantics.heads;
  const RequestInputs& request = problem.requests[id.request];
  const Upstream& upstream = problem.upstream[id.request];
  const double sink = semantics.options.sinks.empty() ? -kInfinity : semantics.options.sinks[id.head];
  const auto keys = multiprecision::visible_keys(semantics, request, id,
                                                 request.slopes.empty() ? 0 : request.slopes[id.head]);
  if (keys.empty() && sink == -kInfinity) return;
  const std::vector<float> q = vector_at(request.q, id.row, id.head, heads.qk_size);
  const std::vector<float> dout = vector_at(upstream.dout, id.row, id.head, heads.v_size);

  Real max = sink;
  for (const auto& key : keys) max = std::max(max, key.score);
  Real total = decay(sink - max);
  std::vector<Real> weights;
  std::vector<Real> dp;
  for (const auto& key : keys) total += weights.emplace_back(decay(key.score - max));
  Real delta = upstream.dlse.data != nullptr ? -exactly(upstream.dlse.at(id.row, id.head, 0)) : 0;
  if (semantics.conventions.lse_base == LseBase::two) delta /= log(Real(2));
  for (std::size_t n = 0; n < keys.size(); ++n) {
    const std::vector<float> v = vector_at(request.v, keys[n].index, place.kv_head, heads.v_size);
    Real& dot = dp.emplace_back(0);
    for (int c = 0; c < heads.v_size; ++c) dot += exactly(double{dout[c]} * v[c]);
    weights[n] /= total;
    delta += weights[n] * dot;
  }

  const auto add_multiple = [&](Output output, std::int64_t token, int head, const Real& factor,
                                const std::vector<float>& vector) {
    for (std::int64_t c = 0; c < std::ssize(vector); ++c)
      sums[output][shapes[output].index(token, head, c)] += factor * exactly(vector[c]);
  };
  for (std::size_t n = 0; n < keys.size(); ++n) {
    const std::int64_t key = keys[n].index;
    const Real ds = weights[n] * (dp[n] - delta);
    const Real dx = ds * keys[n].per_dot;
    add_multiple(Output::dq, place.first_row + id.row, id.head, dx,
                 vector_at(request.k, key, place.kv_head, heads.qk_size));
    add_multiple(Output::dk, place.first_key + key, place.kv_head, dx, q);
    add_multiple(Output::dv, place.first_key + key, place.kv_head, weights[n], dout);
    if (problem.dmask) sums[Output::dmask][mask_entry(problem, shapes[Output::dmask], id, key)] += ds;
  }
  if (sink != -kInfinity) sums[Output::dsinks][id.head] -= decay(sink - max) / total * delta;
}

void add_exact_head(const Problem& problem, const HeadPlace& place, const Gradients& shapes,
                    ExactSums& sums) {
  const int group = problem.semantics.heads.group();
  for (std::int64_t row = 0; row < problem.requests[place.request].q_len; ++row) {
    for (int head = place.kv_head * group; head < (place.kv_head + 1) * group; ++head)
      add_exact_row(problem, place, {place.request, row, head}, shapes, sums);
  }
}

void move_values(ExactSums& sums, std::initializer_list<Output> outputs, Gradients& gradients) {
  for (const Output output : outputs) {
    for (const auto& [index, value] : sums[output])
      gradients[output].values[index] = value.convert_to<double>();
    sums.erase(output);
  }
}

}  // namespace

void make_exact(const Problem& problem, const HeadPlace& place, Gradients& gradients, std::int64_t budget) {
  if (cost_of(problem, place) > budget) return;
  ExactSums sums;
  add_exact_head(problem, place, gradients, sums);
  move_values(sums, {Output::dq, Output::dk, Output::dv}, gradients);
}

void make_exact(const Problem& problem, Gradients& gradients, std::int64_t budget) {
  ExactSums sums;
  bool is_whole = true;
  for_each_head(problem, [&](const HeadPlace& place) {
    if (cost_of(problem, place) > budget) {
      is_whole = false;
      return;
    }
    budget -= cost_of(problem, place);
    add_exact_head(problem, place, gradients, sums);
    move_values(sums, {Output::dq, Output::dk, Output::dv}, gradients);
  });
  if (is_whole) move_values(sums, {Output::dsinks, Output::dmask}, gradients);
}

}  // namespace attnfuzz::oracle::backward
