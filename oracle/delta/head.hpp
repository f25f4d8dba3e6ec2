// One value head of one sequence in fp64, and the recurrence on it.
#pragma once

#include "oracle/delta/matrix.hpp"
#include "oracle/delta/problem.hpp"

namespace attnfuzz::oracle::linear {

/// The inputs after their activations, with the error that each activation may have in a kernel.
struct Head {
  Matrix q;           ///< [tokens, K]
  Matrix k;           ///< [tokens, K]
  Matrix v;           ///< [tokens, V]
  Matrix g;           ///< The logarithms of the decays: [tokens, K], or [tokens, 1] for all channels at once.
  Matrix gate_error;  ///< Absolute, and of that shape.
  Matrix beta;        ///< [tokens, 1]
  Matrix start;       ///< [K, V]
  double scale = 1;
  double norm_error = 0;  ///< Relative, for each element of Q and K.
  double beta_error = 0;  ///< Relative.
  bool is_normalised = false;
  Dtype dtype = Dtype::bf16;
  std::vector<int> stops;  ///< The numbers of tokens after which the state is wanted, in ascending order.

  int tokens() const { return k.rows(); }
  int gate_of(int channel) const { return g.columns() == 1 ? 0 : channel; }
};

/// Reads value head `head`, with the Q and K of `qk_head`.
Head read_head(const Problem& problem, const Sequence& sequence, int head, int qk_head);
inline Head read_head(const Problem& problem, const Sequence& sequence, int head) {
  return read_head(problem, sequence, head, head / problem.heads.group());
}

/// A number for each element of a head's results, or for each of their rows.
struct Results {
  Matrix out;
  std::vector<Matrix> states;  ///< One for each stop.
};

/// What the subject wrote for this head.
Results read_results(const Problem& problem, const Sequence& sequence, int head);

/// The search for a cause also follows these mistakes in the order of a token's steps.
enum class Order { defined, read_before_write, decay_after_write, retrieve_before_decay, no_retrieval };

/// The plain recurrence in fp64.
Results follow(const Head& head, Order order = Order::defined);

/// How a kernel that keeps its state in 16 bits rounds it.
struct Carry {
  Dtype dtype = Dtype::bf16;
  int tokens =
      1;  ///< The state is rounded at the start, and again before each further run of so many tokens.
  bool after_write = false;
  bool after_decay = false;
};
Results follow(const Head& head, const Carry& carry);

/// The plain recurrence to 50 digits, from the stored inputs. It computes only `count` columns from `first`
/// on.
Results follow_exactly(const Problem& problem, const Sequence& sequence, int head, int first, int count);

}  // namespace attnfuzz::oracle::linear
