#include "oracle/delta/chunk.hpp"

#include <algorithm>

#include "oracle/answer.hpp"
#include "oracle/rounding.hpp"
#include "support/simd.hpp"

namespace attnfuzz::oracle::linear {
namespace {

/// Smaller decays count as zero, because arithmetic on subnormal doubles is slow.
constexpr double kLeastDecay = 0x1p-160;
/// Beyond this, a decay is zero in fp32 whatever its error.
constexpr double kLowestGate = -1e6;

double decay_of(double g) {
  const double decay = std::exp(g);
  return decay < kLeastDecay ? 0 : decay;
}

/// Fills row i of a Gram matrix, up to column `end`. `keys` is [K, tokens], decayed to token i.
void add_gram_row(const double* row, double factor, const double* decay_error, int roundings,
                  const Matrix& keys, const Precisions& precisions, int i, int end, Gram& gram) {
  const double steps = std::expm1(roundings * precisions.coarse + 2 * precisions.norm + precisions.over_k);
  const double squares =
      roundings * precisions.coarse * precisions.coarse + 2 * precisions.norm * precisions.norm;
  const double underflow = 2 * precisions.underflow;
  double* value = gram.value[i];
  double* bound = gram.bound[i];
  double* variance = gram.variance[i];
  for (int c = 0; c < keys.rows(); ++c) {
    const double left = factor * row[c];
    if (left == 0) continue;
    const double relative = steps + (1 + steps) * decay_error[c];
    const double relative_squared = squares + decay_error[c] * decay_error[c];
    const double* key = keys[c];
#pragma omp simd
    for (int j = 0; j < end; ++j) {
      const double term = left * key[j];
      // Either operand may underflow, which loses no more than the whole term.
      const double lost =
          std::min(std::abs(term), underflow * (std::abs(left) + std::max(std::abs(key[j]), 1.0)));
      value[j] += term;
      bound[j] += relative * std::abs(term) + lost;
      variance[j] += relative_squared * term * term + lost * lost;
    }
  }
}

/// Computes A, M and k_out. They need the decay between every two tokens, which a running product gives.
void multiply_rows(const Head& head, const Precisions& precisions, int first, Chunk& chunk) {
  const int count = chunk.k.rows();
  chunk.a = chunk.m = {{count, count}, {count, count}, {count, count}};
  Matrix& keys = chunk.k_out = chunk.k.transposed();
  for (int i = 0; i < count; ++i) {
    double decay = 1;
    for (int c = 0; c < keys.rows(); ++c) {
      if (c < head.g.columns()) decay = decay_of(head.g[first + i][c]);
      for (double& key : std::span(keys[c], i)) key = std::abs(key * decay) < kLeastDecay ? 0 : key * decay;
    }
    add_gram_row(chunk.k[i], head.beta[first + i][0], chunk.decay_error[i], 3, keys, precisions, i, i,
                 chunk.a);
    add_gram_row(head.q[first + i], 1, chunk.decay_error[i], 2, keys, precisions, i, i + 1, chunk.m);
  }
}

bool could_overflow(const Chunk& chunk, Dtype dtype) {
  const auto is_large = [&](double value) { return !(std::abs(value) < largest_finite(dtype) / 2); };
  return std::ranges::any_of(std::array{&chunk.s, &chunk.t, &chunk.w, &chunk.u, &chunk.r, &chunk.m.value},
                             [&](const Matrix* one) { return std::ranges::any_of(one->all(), is_large); });
}

/// Takes a head through its chunks.
struct ChunkWalk {
  explicit ChunkWalk(const Head& head) : state(head.start), bound(head), variance(head) {}

  /// Returns the bound and the variance of the chunk's output.
  std::pair<Matrix, Matrix> advance(const Head& head, const Precisions& precisions, int first, int count) {
    Chunk chunk(head, precisions, first, count, std::move(state));
    has_overflowed = has_overflowed || could_overflow(chunk, head.dtype);
    std::pair found{unless_overflowed(std::abs(head.scale) * bound.advance(chunk, precisions)),
                    unless_overflowed(head.scale * head.scale * variance.advance(chunk, precisions))};
    state = std::move(chunk.next);
    return found;
  }

  void add_state_to(Results& bounds, Results& variances) const {
    bounds.states.push_back(unless_overflowed(bound.state()));
    variances.states.push_back(unless_overflowed(variance.state()));
  }

  Matrix unless_overflowed(Matrix errors) const {
    if (has_overflowed) std::ranges::fill(errors.all(), kInfinity);
    return errors;
  }

  Matrix state;
  ChunkBound bound;
  ChunkVariance variance;
  bool has_overflowed = false;
};

}  // namespace

Precisions::Precisions(const Head& head, int chunk_size)
    : operand(head.dtype == Dtype::fp32 ? kTf32Cut : unit_roundoff(head.dtype)),
      coarse(std::max(operand, kTf32Cut)),
      // A kernel may apply the scale before it rounds Q or M.
      underflow(head.dtype == Dtype::fp16
                    ? (0x1p-25 + 0x1p-33) / std::clamp(std::abs(head.scale), 0x1p-20, 1.0)
                    : 0),
      norm(head.norm_error + (head.is_normalised ? unit_roundoff(head.dtype) : 0)),
      beta(head.beta_error),
      over_k((1.5 * head.k.columns() + 8) * kEpsilon),
      over_chunk((1.5 * chunk_size + 8) * kEpsilon) {}

Matrix inside_blocks(const Matrix& a) {
  return Matrix::of(a.rows(), a.columns(),
                    [&](int i, int j) { return i / kInvertedBlock == j / kInvertedBlock ? a[i][j] : 0; });
}

Chunk::Chunk(const Head& head, const Precisions& precisions, int first, int count, Matrix state)
    : s(std::move(state)), k(head.k.slice(first, count)) {
  const int size = k.columns();
  const auto running_sums = [&](const Matrix& terms, auto function) {
    Matrix sums = each(function, terms.slice(first, count));
    for (int i = 1; i < count; ++i) std::transform(sums[i], sums[i + 1], sums[i - 1], sums[i], std::plus<>());
    return sums;
  };
  const auto for_each_channel = [&](const Matrix& of_gates) {
    return Matrix::of(count, size, [&](int i, int c) { return of_gates[i][head.gate_of(c)]; });
  };
  const Matrix sums = running_sums(head.g, [](double g) { return std::max(g, kLowestGate); });
  const Matrix sizes = running_sums(head.g, [](double g) { return std::abs(std::max(g, kLowestGate)); });
  const Matrix errors = running_sums(head.gate_error, [](double error) { return error; });
  const Matrix decay_in = for_each_channel(each(decay_of, sums));
  decay_to_end = for_each_channel(Matrix::of(
      count, sums.columns(), [&](int i, int c) { return decay_of(sums[count - 1][c] - sums[i][c]); }));
  decay_error = for_each_channel(Matrix::of(count, sums.columns(), [&](int i, int c) {
    return std::expm1(errors[i][c] + kEpsilon * (2 * (count + 6) * sizes[i][c] + 16));
  }));
  end_decay = decay_in.slice(count - 1, 1).transposed();
  end_error = decay_error.slice(count - 1, 1).transposed();

  const Matrix beta = head.beta.slice(first, count);
  q_in = each(std::multiplies<>(), head.q.slice(first, count), decay_in);
  k_in = scaled_rows(beta, each(std::multiplies<>(), k, decay_in));
  beta_v = scaled_rows(beta, head.v.slice(first, count));
  vectorised([&] { multiply_rows(head, precisions, first, *this); });
  t = solve(-1 * a.value, identity(count));
  r = beta_v - k_in * s;
  w = t * k_in;
  u = t * r;
  z = q_in - m.value * w;
  transition = scaled_rows(end_decay, identity(size)) - k_out * w;
  next = scaled_rows(end_decay, s) + k_out * u;
  for (int i = first; i < first + count; ++i)
    stretch *= stretch_of(head, i) * std::exp(std::ranges::max(std::span(head.g[i], head.g.columns())));
}

Allowance chunked_allowance(const Head& head, int chunk_size) {
  const Precisions precisions(head, chunk_size);
  Results bounds{{head.tokens(), head.v.columns()}};
  Results variances{{head.tokens(), 1}};
  ChunkWalk walk(head);
  auto stop = head.stops.begin();
  for (int first = 0;; first += std::min(chunk_size, head.tokens() - first)) {
    for (; stop != head.stops.end() && *stop == first; ++stop) walk.add_state_to(bounds, variances);
    const int count = std::min(chunk_size, head.tokens() - first);
    if (count == 0) return {std::move(bounds), std::move(variances)};
    // A state from inside a chunk is the end of a shorter chunk.
    for (; stop != head.stops.end() && *stop < first + count; ++stop) {
      ChunkWalk shorter = walk;
      shorter.advance(head, precisions, first, *stop - first);
      shorter.add_state_to(bounds, variances);
    }
    const auto [bound, variance] = walk.advance(head, precisions, first, count);
    bounds.out.set_rows(first, bound);
    variances.out.set_rows(first, variance);
  }
}

}  // namespace attnfuzz::oracle::linear
