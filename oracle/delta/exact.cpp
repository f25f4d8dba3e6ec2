// The definition of the gated delta rule and of KDA, computed to 50 digits.
#include <algorithm>
#include <boost/multiprecision/cpp_bin_float.hpp>

#include "oracle/delta/head.hpp"

namespace attnfuzz::oracle::linear {
namespace {

using Real =
    boost::multiprecision::number<boost::multiprecision::cpp_bin_float<50>, boost::multiprecision::et_off>;
using Reals = std::vector<Real>;

Real exact_sigmoid(const Real& x) { return 1 / (1 + exp(-x)); }

Reals exact_vector(const Problem& problem, const TensorView& view, std::int64_t token, int head) {
  Reals row;
  Real squares = Real(1) / 1'000'000;
  for (int i = 0; i < problem.heads.k_size; ++i) {
    row.emplace_back(view.at(token, head / problem.heads.group(), i));
    squares += row.back() * row.back();
  }
  const Real length = problem.rule.l2norm ? sqrt(squares) : Real(1);
  for (Real& value : row) value /= length;
  return row;
}

Real exact_decay(const Problem& problem, std::int64_t token, int head, int channel) {
  const Real g = problem.g.at(token, head, channel);
  if (problem.rule.gate == delta::Gate::log) return exp(g);
  const Real rate = exp(Real(problem.a_log.data != nullptr ? problem.a_log.at(0, head, 0) : 0));
  const Real x = g + Real(problem.dt_bias.data != nullptr ? problem.dt_bias.at(0, head, channel) : 0);
  if (problem.rule.gate == delta::Gate::softplus) return exp(-rate * log(1 + exp(x)));
  return exp(Real(problem.rule.lower_bound) * exact_sigmoid(rate * x));
}

Real exact_beta(const Problem& problem, std::int64_t token, int head) {
  Real beta = problem.beta.at(token, head, 0);
  if (!problem.rule.beta_sigmoid) return beta;
  return (problem.rule.negative_eigenvalues ? 2 : 1) * exact_sigmoid(beta);
}

Real exact_dot(const Reals& a, const Reals& b) {
  Real sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace

Results follow_exactly(const Problem& problem, const Sequence& sequence, int head, int first, int count) {
  const int size = problem.heads.k_size;
  // The columns of the state never mix.
  std::vector<Reals> columns(count, Reals(size));
  for (int c = 0; c < count && sequence.initial.data != nullptr; ++c) {
    for (int i = 0; i < size; ++i) columns[c][i] = sequence.initial.at(head, i, first + c);
  }
  Results results{{sequence.length, count}};
  for (int t = 0;; ++t) {
    for (auto n = std::ranges::count(sequence.snapshots, t, &Snapshot::after); n > 0; --n)
      results.states.push_back(
          Matrix::of(size, count, [&](int i, int c) { return columns[c][i].convert_to<double>(); }));
    if (t == sequence.length) return results;

    const std::int64_t token = sequence.first + t;
    const Reals q = exact_vector(problem, problem.q, token, head);
    const Reals k = exact_vector(problem, problem.k, token, head);
    const Real beta = exact_beta(problem, token, head);
    Reals decays(size, exact_decay(problem, token, head, 0));
    for (int i = 1; i < problem.rule.gate_size(problem.heads); ++i)
      decays[i] = exact_decay(problem, token, head, i);
    for (int c = 0; c < count; ++c) {
      Reals& state = columns[c];
      for (int i = 0; i < size; ++i) state[i] *= decays[i];
      const Real write = beta * (Real(problem.v.at(token, head, first + c)) - exact_dot(state, k));
      for (int i = 0; i < size; ++i) state[i] += k[i] * write;
      results.out[t][c] =
          (Real(problem.rule.scale_for(problem.heads)) * exact_dot(state, q)).convert_to<double>();
    }
  }
}

}  // namespace attnfuzz::oracle::linear
