// The quantities that a chunked kernel computes for one chunk, and the two accounts of their errors.
// docs/internals/delta-bound.md has the formulas under the same letters.
#pragma once

#include "oracle/delta/allowance.hpp"

namespace attnfuzz::oracle::linear {

/// The errors of single steps.
struct Precisions {
  explicit Precisions(const Head& head, int chunk_size);

  double operand;    ///< Rounding an operand of a product, which is to Q's type or to TF32.
  double coarse;     ///< The same where a kernel may use either of those.
  double underflow;  ///< The absolute error of a rounding near zero.
  double norm;       ///< An element of Q or K after normalising.
  double beta;
  double over_k;      ///< An fp32 sum over a head.
  double over_chunk;  ///< An fp32 sum over a chunk.
};

/// A kernel inverts diagonal blocks of this size at about fp32's precision, and joins them with products.
inline constexpr int kInvertedBlock = 16;

/// A product of decayed rows, such as Q * K^T, with the errors that rounding its operands causes.
struct Gram {
  Matrix value;
  Matrix bound;
  Matrix variance;
};

struct Chunk {
  /// `state` is the exact one before token `first`.
  Chunk(const Head& head, const Precisions& precisions, int first, int count, Matrix state);

  Matrix s;            ///< The state before the chunk.
  Matrix decay_error;  ///< [tokens, K]: relative, for any decay that ends at a token.
  Matrix end_decay;    ///< [K, 1]
  Matrix end_error;    ///< [K, 1]
  Matrix k;
  Matrix decay_to_end;  ///< [tokens, K]
  Matrix q_in;          ///< Q, decayed from the chunk's start.
  Matrix k_in;          ///< Beta times K, likewise.
  Matrix k_out;         ///< [K, tokens]: K, decayed to the chunk's end.
  Matrix beta_v;
  Gram a;              ///< Beta times K * K^T, strictly lower triangular.
  Gram m;              ///< Q * K^T, lower triangular.
  Matrix t;            ///< (I + A)^-1
  Matrix r;            ///< beta_v - k_in * S
  Matrix w;            ///< T * k_in
  Matrix u;            ///< T * R, which the tokens write.
  Matrix z;            ///< q_in - M * W, which takes an error of S to the output.
  Matrix transition;   ///< It takes an error of S to the next state.
  double stretch = 1;  ///< No less than the 2-norm of that.
  Matrix next;         ///< The state after the chunk.
};

/// The error of a chunk's output, before the scale, and that of the state after it.
class ChunkBound {
 public:
  explicit ChunkBound(const Head& head)
      : error_(head.start.rows(), head.start.columns()), norms_(1, error_.columns()) {}

  /// Moves past the chunk, and returns the bound of its output.
  Matrix advance(const Chunk& chunk, const Precisions& precisions);
  const Matrix& state() const { return error_; }

 private:
  /// A bound on |factor * the state's error|.
  Matrix through(const Matrix& factor) const;

  Matrix error_;
  Matrix norms_;  ///< The 2-norm of each column's error.
};

/// The same for the variances of rows.
class ChunkVariance {
 public:
  explicit ChunkVariance(const Head& head)
      : covariance_(head.start.rows(), head.start.rows()), state_(head.start.rows(), 1) {}

  Matrix advance(const Chunk& chunk, const Precisions& precisions);
  const Matrix& state() const { return state_; }

 private:
  Matrix covariance_;  ///< Between the rows of the state's error, summed over its columns.
  Matrix state_;
};

/// The parts of a matrix inside the inverted blocks, and outside them.
Matrix inside_blocks(const Matrix& a);
inline Matrix outside_blocks(const Matrix& a) { return a - inside_blocks(a); }

}  // namespace attnfuzz::oracle::linear
