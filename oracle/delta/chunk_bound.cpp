// The worst-case error of a chunked kernel.
#include <algorithm>

#include "oracle/delta/chunk.hpp"
#include "oracle/rounding.hpp"

namespace attnfuzz::oracle::linear {
namespace {

/// Returns `other` if `preferred` is NaN, as it is where an infinite error has met a zero.
double lesser(double preferred, double other) { return preferred < other ? preferred : other; }

/// The error of numbers of these sizes, which already have these errors, after `count` more roundings.
Matrix rounded(const Precisions& precisions, const Matrix& sizes, const Matrix& errors, int count = 1) {
  const double relative = std::expm1(count * precisions.operand);
  return each(
      [&](double size, double error) {
        return error + relative * (size + error) + count * std::min(size + error, precisions.underflow);
      },
      sizes, errors);
}

/// The error of decayed rows of Q or K, which are rounded twice. `more` is a further relative error.
Matrix error_of_decayed(const Precisions& precisions, const Matrix& sizes, const Matrix& decay_error,
                        double more) {
  const double factor = (1 + precisions.norm) * (1 + more);
  const auto before_rounding = [&](double size, double decay) { return size * (factor * (1 + decay) - 1); };
  return rounded(precisions, sizes, each(before_rounding, sizes, decay_error), 2);
}

Matrix below_diagonal(const Matrix& a) {
  return Matrix::of(a.rows(), a.columns(), [&](int i, int j) { return j < i ? std::abs(a[i][j]) : 0; });
}

/// Sums the absolute values of all products of the form block * link * block * ... * block.
Matrix paths(const Matrix& blocks, const Matrix& links) { return solve(blocks * links, blocks); }

Matrix error_of_inverse(const Chunk& chunk, const Precisions& precisions) {
  const Matrix one = identity(chunk.t.rows());
  const Matrix t = abs(chunk.t);
  const Matrix a_error = chunk.a.bound + precisions.beta * abs(chunk.a.value);
  const Matrix a = abs(chunk.a.value) + a_error;
  const Matrix from_a = paths(t, a_error) - t;

  // Inside a block, any method will do whose error is a few roundings for each step of each path.
  const Matrix blocks = paths(abs(solve(-1 * inside_blocks(chunk.a.value), one)), inside_blocks(a_error));
  const Matrix inner = inside_blocks(a);
  const Matrix block_error = below_diagonal(
      rounded(precisions, blocks, solve((1 + 80 * kEpsilon) * inner, one) - solve(inner, one)));
  const Matrix links = outside_blocks(a);
  const double per_link = std::exp(4 * precisions.coarse + 2 * precisions.over_chunk);
  const Matrix from_joining = paths(blocks + block_error, per_link * links) - paths(blocks, links);
  return below_diagonal(rounded(precisions, t, from_a + from_joining));
}

}  // namespace

Matrix ChunkBound::through(const Matrix& factor) const {
  const Matrix by_elements = abs(factor) * error_;
  const Matrix lengths = each([](double sum) { return std::sqrt(sum); }, row_squares(factor));
  return Matrix::of(by_elements.rows(), by_elements.columns(), [&](int i, int c) {
    return lengths[i][0] == 0 ? 0 : lesser(by_elements[i][c], lengths[i][0] * norms_[0][c]);
  });
}

Matrix ChunkBound::advance(const Chunk& chunk, const Precisions& precisions) {
  const double over_chunk = precisions.over_chunk;
  const double over_both = precisions.over_k + over_chunk;
  const Matrix t_error = error_of_inverse(chunk, precisions);
  const Matrix t = abs(chunk.t) + t_error;
  // These describe the kernel's own state, and its copy in the operands' type.
  const Matrix s = abs(chunk.s) + error_;
  const Matrix copy_error = rounded(precisions, s, 0 * abs(chunk.s));
  const Matrix copy = s + copy_error;

  // The error of U, given the kernel's own state.
  const Matrix beta_v = abs(chunk.beta_v);
  const Matrix k_in = abs(chunk.k_in);
  const Matrix v_error = rounded(precisions, beta_v, (kEpsilon + precisions.beta) * beta_v);
  const Matrix k_error = error_of_decayed(precisions, k_in, chunk.decay_error, precisions.beta);
  const Matrix of_v = t * (beta_v + v_error);
  const Matrix w = t * (k_in + k_error);
  const Matrix u = abs(chunk.u) + through(chunk.w);
  const Matrix u_error =
      rounded(precisions, u,
              t_error * (abs(chunk.r) + through(chunk.k_in)) + t * (v_error + k_error * s) +
                  rounded(precisions, of_v, over_chunk * of_v) + w * copy_error +
                  rounded(precisions, w, over_both * w) * copy);

  const Matrix q_in = abs(chunk.q_in);
  const Matrix m = abs(chunk.m.value);
  const Matrix m_error = rounded(precisions, m, chunk.m.bound, 2);
  Matrix out = through(chunk.z) + error_of_decayed(precisions, q_in, chunk.decay_error, over_both) * copy +
               q_in * copy_error + m * u_error + (m_error + over_chunk * (m + m_error)) * (u + u_error);

  // The decay to the chunk's end may be applied to K or to U before either is rounded.
  const Matrix k_out = abs(chunk.k_out);
  const Matrix decayed_error = rounded(precisions, u, u_error);
  const Matrix end_error =
      Matrix::of(k_out.rows(), k_out.columns(), [&](int c, int) { return chunk.end_error[c][0]; });
  const Matrix kept_error =
      each([&](double decay, double error) { return decay * ((1 + error) * (1 + over_chunk) - 1); },
           chunk.end_decay, chunk.end_error);
  Matrix added = k_out * decayed_error +
                 error_of_decayed(precisions, k_out, end_error, over_chunk) * (u + decayed_error) +
                 scaled_rows(kept_error, s);
  if (precisions.underflow > 0) {
    const auto lost = [&](int i, int c) {
      const double decay = std::ranges::max(std::span(chunk.decay_to_end[i], chunk.decay_to_end.columns()));
      return 1.02 * std::min(precisions.underflow, decay * (u[i][c] + u_error[i][c]));
    };
    added = std::move(added) + abs(chunk.k).transposed() * Matrix::of(u.rows(), u.columns(), lost);
  }
  const Matrix next = through(chunk.transition) + added;
  norms_ = each(lesser, column_norms(next), chunk.stretch * norms_ + column_norms(added));
  error_ =
      Matrix::of(next.rows(), next.columns(), [&](int i, int c) { return lesser(next[i][c], norms_[0][c]); });
  return out;
}

}  // namespace attnfuzz::oracle::linear
