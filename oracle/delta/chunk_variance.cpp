// The variance of a chunked kernel's error, which the statistical test needs.
//
// Every column of the state has the same transitions, so one covariance matrix serves the sum over all
// columns. Unlike the bound, it is carried from chunk to chunk without taking absolute values.
#include "oracle/delta/chunk.hpp"
#include "oracle/rounding.hpp"

namespace attnfuzz::oracle::linear {
namespace {

double square(double x) { return x * x; }

/// The variance of each number after `count` roundings, and after a further relative error of `more`.
Matrix noise(const Precisions& precisions, const Matrix& values, int count, double more = 0) {
  const double relative = count * square(precisions.operand) + square(more);
  return each(
      [&](double x) {
        return relative * x * x + count * square(std::min(std::abs(x), precisions.underflow));
      },
      values);
}

Matrix noise_of_decayed(const Precisions& precisions, const Matrix& values, const Matrix& decay_error) {
  return noise(precisions, values, 2, precisions.norm) +
         squared(each(std::multiplies<>(), values, decay_error));
}

/// The variance of each element of T, apart from what A's error causes.
Matrix noise_of_inverse(const Chunk& chunk, const Precisions& precisions) {
  const Matrix one = identity(chunk.t.rows());
  const Matrix t = squared(chunk.t);
  const Matrix inside = 8 * kEpsilon * (solve(abs(inside_blocks(chunk.a.value)), one) - one);
  const Matrix joined = 4 * square(precisions.coarse) * (t * squared(outside_blocks(chunk.a.value)) * t);
  return noise(precisions, chunk.t - one, 2) + squared(inside) + joined;
}

/// Returns factor * diag(variances) * factor^T.
Matrix spread(const Matrix& factor, const Matrix& variances) {
  return factor * scaled_rows(variances, factor.transposed());
}

/// Copies of one token all round in the same way, so their errors do not average out. Together they are as
/// inaccurate as a single write, which is rounded six times on its way into the state.
Matrix at_least_one_write(const Precisions& precisions, const Matrix& variances, const Matrix& exact) {
  return each([](double a, double b) { return std::max(a, b); }, variances,
              6 * square(precisions.operand) * row_squares(exact));
}

}  // namespace

Matrix ChunkVariance::advance(const Chunk& chunk, const Precisions& precisions) {
  const Matrix s = row_squares(chunk.s);
  const Matrix u = row_squares(chunk.u);
  // The errors of U come in three kinds: of the state's copy, before the product with T, and after it.
  const Matrix of_copy = row_sums(noise(precisions, chunk.s, 1));
  const Matrix before_t = row_sums(noise(precisions, chunk.beta_v, 1)) + square(precisions.beta) * u +
                          noise_of_decayed(precisions, chunk.k_in, chunk.decay_error) * s +
                          chunk.a.variance * u;
  const Matrix after_t = noise_of_inverse(chunk, precisions) * row_squares(chunk.r) +
                         row_sums(noise(precisions, chunk.t * chunk.beta_v, 1)) +
                         noise(precisions, chunk.w, 1) * s + row_sums(noise(precisions, chunk.u, 2));

  const Matrix& m = chunk.m.value;
  Matrix out = abs(row_sums(each(std::multiplies<>(), chunk.z * covariance_, chunk.z))) +
               (squared(chunk.q_in) + squared(chunk.q_in - chunk.z)) * of_copy +
               noise_of_decayed(precisions, chunk.q_in, chunk.decay_error) * s +
               squared(m * chunk.t) * before_t + squared(m) * after_t +
               (chunk.m.variance + noise(precisions, m, 2)) * u;

  const Matrix& k_out = chunk.k_out;
  const Matrix end_error =
      Matrix::of(k_out.rows(), k_out.columns(), [&](int c, int) { return chunk.end_error[c][0]; });
  const auto kept = [&](double decay, double error, double size) {
    return square(decay * (error + precisions.over_chunk)) * size;
  };
  // A decayed U can underflow in fp16, however small its key's decay makes the product.
  const Matrix lost = Matrix::of(u.rows(), 1, [&](int i, int) {
    return std::min(chunk.u.columns() * square(precisions.underflow), u[i][0]);
  });
  const Matrix own = noise_of_decayed(precisions, k_out, end_error) * u +
                     each(kept, chunk.end_decay, chunk.end_error, s) + squared(chunk.k.transposed()) * lost;
  covariance_ = chunk.transition * covariance_ * chunk.transition.transposed() +
                spread(k_out * chunk.t, before_t) + spread(k_out, after_t) +
                spread(k_out * chunk.w, of_copy) + scaled_rows(own, identity(s.rows()));
  for (double& value : covariance_.all()) value = std::abs(value) < square(kFlushed) ? 0 : value;
  const Matrix diagonal = Matrix::of(s.rows(), 1, [&](int i, int) { return std::abs(covariance_[i][i]); });
  state_ = at_least_one_write(precisions, diagonal, chunk.next);
  return at_least_one_write(precisions, out, chunk.q_in * chunk.s + m * chunk.u);
}

}  // namespace attnfuzz::oracle::linear
