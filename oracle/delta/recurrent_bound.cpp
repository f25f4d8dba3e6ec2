// The worst-case error of a kernel that takes one token at a time in fp32.
//
// The state's error is bounded twice: for each element, and as the 2-norm of each column. The first is tight
// for sparse keys. The second keeps the contraction of a step, which absolute values lose.
#include <algorithm>

#include "oracle/delta/allowance.hpp"
#include "oracle/rounding.hpp"
#include "support/simd.hpp"

namespace attnfuzz::oracle::linear {
namespace {

class RecurrentBound {
 public:
  explicit RecurrentBound(const Head& head)
      : head_(head),
        columns_(head.v.columns()),
        dot_error_((head.k.columns() + 8) * kEpsilon + head.norm_error),
        state_(head.start),
        error_(state_.rows(), columns_),
        norms_(columns_) {}

  Matrix state_bound() const {
    return Matrix::of(error_.rows(), columns_,
                      [&](int i, int c) { return std::min(norms_[c], error_[i][c]); });
  }

  void step(int t, double* out_bound) {
    Matrix sums(kSums, columns_);
    decay_and_retrieve(t, sums);
    find_write(t, sums);
    write_and_read(t, sums);
    const double stretch = stretch_of(head_, t);
    const double q_length = std::sqrt(row_squares(head_.q.slice(t, 1))[0][0]);
    for (int c = 0; c < columns_; ++c) {
      norms_[c] =
          std::min(stretch * norms_[c] + std::sqrt(sums[new_squares][c]), std::sqrt(sums[squares][c]));
      const double carried = std::min(q_length * norms_[c], sums[read_error][c]);
      out_bound[c] = std::abs(head_.scale) * (carried + dot_error_ * sums[read_size][c]);
    }
  }

 private:
  /// One token's quantities, each with an element for each column.
  enum Sum : int {
    retrieved,
    retrieved_size,
    retrieved_error,
    decay_squares,
    write,
    write_size,
    write_error,  ///< Only what this step's own rounding adds.
    new_squares,
    squares,
    read_error,
    read_size,
    kSums
  };

  void decay_and_retrieve(int t, Matrix& sums) {
    double decay = 1;
    double decay_error = 0;
    double slowest = 0;
    for (int i = 0; i < state_.rows(); ++i) {
      if (i < head_.g.columns()) {
        const double g = head_.g[t][i];
        const double g_error = head_.gate_error[t][i];
        decay = std::exp(g);
        slowest = std::max(slowest, decay);
        // Every exponential gives exactly 1 for 0. A decay that underflows has no error that matters.
        const bool is_exact = (g == 0 && g_error == 0) || decay == 0;
        decay_error = is_exact ? 0 : std::expm1(g_error + kEpsilon * (6 + 3 * std::abs(g)));
      }
      decay_row(i, decay, decay_error, head_.k[t][i], sums);
    }
    for (int c = 0; c < columns_; ++c) norms_[c] = slowest * norms_[c] + std::sqrt(sums[decay_squares][c]);
  }

  void decay_row(int i, double decay, double decay_error, double key, Matrix& sums) {
    double* state = state_[i];
    double* error = error_[i];
    const double* norms = norms_.data();
    double* value = sums[retrieved];
    double* size = sums[retrieved_size];
    double* carried = sums[retrieved_error];
    double* added_squares = sums[decay_squares];
#pragma omp simd
    for (int c = 0; c < columns_; ++c) {
      const double decayed = decay * state[c];
      const double old_error = decay * (error[c] < norms[c] ? error[c] : norms[c]);
      const double added = decay_error * (std::abs(decayed) + old_error);
      state[c] = decayed;
      error[c] = old_error + added;
      value[c] += key * decayed;
      size[c] += std::abs(key) * (std::abs(decayed) + old_error + added);
      carried[c] += std::abs(key) * (old_error + added);
      added_squares[c] += added * added;
    }
  }

  void find_write(int t, Matrix& sums) const {
    const double beta = head_.beta[t][0];
    for (int c = 0; c < columns_; ++c) {
      sums[write][c] = beta * (head_.v[t][c] - sums[retrieved][c]);
      const double size = std::abs(sums[write][c]) + std::abs(beta) * sums[retrieved_error][c];
      const double own =
          std::abs(beta) * (dot_error_ * sums[retrieved_size][c] + 2 * kEpsilon * std::abs(head_.v[t][c]));
      sums[write_error][c] = own + (4 * kEpsilon + head_.norm_error + head_.beta_error) * 1.01 * (size + own);
      sums[write_size][c] = size + sums[write_error][c];
    }
  }

  void write_and_read(int t, Matrix& sums) {
    const double beta = head_.beta[t][0];
    const double* value = sums[write];
    const double* size = sums[write_size];
    const double* own = sums[write_error];
    const double* carried = sums[retrieved_error];
    double* added_squares = sums[new_squares];
    double* all_squares = sums[squares];
    double* out_error = sums[read_error];
    double* out_size = sums[read_size];
    for (int i = 0; i < state_.rows(); ++i) {
      const double key = head_.k[t][i];
      const double key_size = std::abs(key);
      const double query_size = std::abs(head_.q[t][i]);
      const double kept = std::abs(1 - beta * key * key);
      const double mixed = std::abs(beta) * key_size;
      // Adding zero is exact.
      const double rounding = mixed == 0 ? 0 : 1.01 * kEpsilon;
      double* state = state_[i];
      double* error = error_[i];
#pragma omp simd
      for (int c = 0; c < columns_; ++c) {
        const double terms = std::abs(state[c]) + error[c] + key_size * size[c];
        const double added = key_size * own[c] + rounding * terms;
        const double total = kept * error[c] + mixed * std::abs(carried[c] - key_size * error[c]) + added;
        state[c] += key * value[c];
        error[c] = total;
        added_squares[c] += added * added;
        all_squares[c] += total * total;
        out_error[c] += query_size * total;
        out_size[c] += query_size * terms;
      }
    }
  }

  const Head& head_;
  const int columns_;
  const double dot_error_;  ///< The relative error of a sum over K with a normalised Q or K.
  Matrix state_;
  Matrix error_;
  std::vector<double> norms_;
};

}  // namespace

double stretch_of(const Head& head, int token) {
  return std::max(1.0, std::abs(1 - head.beta[token][0] * row_squares(head.k.slice(token, 1))[0][0]));
}

Allowance recurrent_allowance(const Head& head) {
  Results bound{{head.tokens(), head.v.columns()}};
  RecurrentBound recurrence(head);
  for (int t = 0; t <= head.tokens(); ++t) {
    for (auto n = std::ranges::count(head.stops, t); n > 0; --n)
      bound.states.push_back(recurrence.state_bound());
    if (t < head.tokens()) vectorised([&] { recurrence.step(t, bound.out[t]); });
  }
  return {std::move(bound)};
}

}  // namespace attnfuzz::oracle::linear
