#include "oracle/delta/head.hpp"

#include <algorithm>

#include "oracle/rounding.hpp"
#include "support/simd.hpp"

namespace attnfuzz::oracle::linear {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

Matrix read_rows(const TensorView& view, std::int64_t first, int rows, int head, int columns) {
  return Matrix::of(rows, columns, [&](int i, int c) { return view.at(first + i, head, c); });
}

Matrix read_state(const TensorView& state, int head, const delta::Heads& heads) {
  return Matrix::of(heads.k_size, heads.v_size,
                    [&](int i, int c) { return state.data != nullptr ? state.at(head, i, c) : 0.0; });
}

/// Returns the largest relative change that another place for the epsilon would make in any row, together
/// with the underflow of its squares, each of which may be off by `underflow`.
double normalise(Matrix& rows, double underflow) {
  const Matrix squares = row_squares(rows);
  const Matrix lost = row_sums(each([&](double x) { return std::min(x * x, underflow); }, rows));
  double most = 0;
  for (int t = 0; t < rows.rows(); ++t) {
    if (const double sum = squares[t][0]; sum > 0)
      most = std::max(most, delta::kNormEpsilon * (0.5 / sum + 1 / std::sqrt(sum)) + lost[t][0] / sum);
  }
  rows =
      scaled_rows(each([](double sum) { return 1 / std::sqrt(sum + delta::kNormEpsilon); }, squares), rows);
  return most;
}

void activate_gates(const Problem& problem, int head, Head& made) {
  const double a_log = problem.a_log.data != nullptr ? problem.a_log.at(0, head, 0) : 0;
  const double rate = std::exp(a_log);
  const double lowest = problem.rule.lower_bound;
  for (int t = 0; t < made.g.rows(); ++t) {
    for (int c = 0; c < made.g.columns(); ++c) {
      double& g = made.g[t][c];
      const double x = g + (problem.dt_bias.data != nullptr ? problem.dt_bias.at(0, head, c) : 0);
      double error = 0;
      if (problem.rule.gate == delta::Gate::softplus) {
        g = -rate * (std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))));
        error = rate * (12 + 4 * std::abs(x) * sigmoid(x)) - g * (12 + 2 * std::abs(a_log));
      } else {
        g = lowest * sigmoid(rate * x);
        error = -4 * lowest - g * (12 + sigmoid(-rate * x) * std::abs(rate * x) * (8 + 2 * std::abs(a_log)));
      }
      made.gate_error[t][c] = kEpsilon * error;
    }
  }
}

void activate_betas(const Problem& problem, Head& made) {
  double lowest = 0;
  for (double& beta : made.beta.all()) {
    lowest = std::min(lowest, beta);
    beta = (problem.rule.negative_eigenvalues ? 2 : 1) * sigmoid(beta);
  }
  // Kernels round the sigmoid to beta's own type, to match an unfused one.
  made.beta_error = kEpsilon * (12 - 2 * lowest) + unit_roundoff(problem.beta.dtype);
}

/// Adds factor * row to `sums`.
void add_row(double factor, const double* row, std::span<double> sums) {
  for (std::size_t c = 0; c < sums.size(); ++c) sums[c] += factor * row[c];
}

class Recurrence {
 public:
  Recurrence(const Head& head, const std::optional<Carry>& carry)
      : head_(head), carry_(carry), state_(head.start), write_(head.v.columns()) {}

  const Matrix& state() const { return state_; }

  void step(int t, Order order, std::span<double> out) {
    const bool decays_first = order != Order::decay_after_write && order != Order::retrieve_before_decay;
    if (carry_ && t % carry_->tokens == 0) round_state(carry_->dtype);
    if (decays_first) decay(t);
    if (carry_ && carry_->after_decay) round_state(carry_->dtype);
    std::ranges::fill(write_, 0);
    if (order != Order::no_retrieval) retrieve(-1, head_.k[t], write_);
    add_row(1, head_.v[t], write_);
    if (order == Order::retrieve_before_decay) decay(t);
    if (order == Order::read_before_write) retrieve(head_.scale, head_.q[t], out);
    for (int i = 0; i < state_.rows(); ++i) {
      if (const double factor = head_.beta[t][0] * head_.k[t][i]; factor != 0)
        add_row(factor, write_.data(), {state_[i], write_.size()});
    }
    if (order == Order::decay_after_write) decay(t);
    if (carry_ && carry_->after_write) round_state(carry_->dtype);
    if (order != Order::read_before_write) retrieve(head_.scale, head_.q[t], out);
  }

 private:
  void round_state(Dtype dtype) {
    for (double& value : state_.all()) value = round_to(dtype, static_cast<float>(value));
  }

  void decay(int t) {
    double factor = 1;
    for (int i = 0; i < state_.rows(); ++i) {
      if (i < head_.g.columns()) factor = std::exp(head_.g[t][i]);
      for (double& value : std::span(state_[i], write_.size())) value *= factor;
    }
  }

  void retrieve(double factor, const double* key, std::span<double> sums) const {
    for (int i = 0; i < state_.rows(); ++i) add_row(factor * key[i], state_[i], sums);
  }

  const Head& head_;
  std::optional<Carry> carry_;
  Matrix state_;
  std::vector<double> write_;
};

Results follow_steps(const Head& head, Order order, const std::optional<Carry>& carry) {
  Results results{{head.tokens(), head.v.columns()}};
  Recurrence recurrence(head, carry);
  for (int t = 0; t <= head.tokens(); ++t) {
    results.states.insert(results.states.end(), std::ranges::count(head.stops, t), recurrence.state());
    if (t == head.tokens()) break;
    vectorised(
        [&] { recurrence.step(t, order, {results.out[t], static_cast<std::size_t>(head.v.columns())}); });
  }
  return results;
}

}  // namespace

Head read_head(const Problem& problem, const Sequence& sequence, int head, int qk_head) {
  const delta::Heads& heads = problem.heads;
  const delta::Rule& rule = problem.rule;
  const auto rows_of = [&](const TensorView& view, int of_head, int columns) {
    return read_rows(view, sequence.first, sequence.length, of_head, columns);
  };
  Head made{.q = rows_of(problem.q, qk_head, heads.k_size),
            .k = rows_of(problem.k, qk_head, heads.k_size),
            .v = rows_of(problem.v, head, heads.v_size),
            .g = rows_of(problem.g, head, rule.gate_size(heads)),
            .gate_error = {sequence.length, rule.gate_size(heads)},
            .beta = rows_of(problem.beta, head, 1),
            .start = read_state(sequence.initial, head, heads),
            .scale = rule.scale_for(heads),
            .is_normalised = rule.l2norm,
            .dtype = problem.q.dtype};
  for (const Snapshot& snapshot : sequence.snapshots) made.stops.push_back(snapshot.after);
  if (rule.l2norm) {
    const bool is_narrow = problem.rounding.narrow_norm;
    const double underflow = is_narrow ? underflow_error(made.dtype, {}) : 0;
    made.norm_error = std::max(normalise(made.q, underflow), normalise(made.k, underflow)) +
                      kEpsilon * (heads.k_size / 2.0 + 12) + (is_narrow ? 4 * unit_roundoff(made.dtype) : 0);
  }
  if (rule.gate != delta::Gate::log) activate_gates(problem, head, made);
  if (rule.beta_sigmoid) activate_betas(problem, made);
  return made;
}

Results read_results(const Problem& problem, const Sequence& sequence, int head) {
  Results got{read_rows(problem.out, sequence.first, sequence.length, head, problem.heads.v_size)};
  for (const Snapshot& snapshot : sequence.snapshots)
    got.states.push_back(read_state(snapshot.state, head, problem.heads));
  return got;
}

Results follow(const Head& head, Order order) { return follow_steps(head, order, std::nullopt); }

Results follow(const Head& head, const Carry& carry) { return follow_steps(head, Order::defined, carry); }

}  // namespace attnfuzz::oracle::linear
