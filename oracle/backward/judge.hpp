// Compares a subject's gradients with the oracle's, and explains a difference.
#pragma once

#include <map>

#include "oracle/backward/gradients.hpp"
#include "problem/result/cause.hpp"

namespace attnfuzz::oracle::backward {

/// The gradients that a subject gave, each indexed like the oracle's. Any of them may be missing.
using Results = std::map<Output, TensorView>;

/// The mismatch is the first wrong element of dQ, dK, dV, dsinks and dmask, in that order. For dK and dV, its
/// row is a key. If its head is small, multiprecision confirms it, which changes `gradients`.
Verdict judge(const Problem& problem, Gradients& gradients, const Results& results,
              const Method& method = {});

/// The statistical test, for gradients that are within their bounds. Returns the row whose error exceeds its
/// limit by most. The elements of Q, K and dO must be independent and symmetric about zero.
std::optional<Mismatch> test_long_sums(const Problem& problem, const Gradients& gradients,
                                       const Results& results, const Method& method = {},
                                       bool may_use_gpu = false);

/// The request that holds a token of one of the tensors, and the token's index in that request.
std::pair<std::int64_t, std::int64_t> locate(const Problem& problem, Output output, std::int64_t token);

/// Calls `visit(token, head, column, element, got)` for each element of one gradient.
void for_each_element(const Bounded& exact, const TensorView& got, const auto& visit) {
  for (std::int64_t token = 0, n = 0; token < exact.tokens; ++token) {
    for (int head = 0; head < exact.heads; ++head) {
      for (std::int64_t c = 0; c < exact.columns; ++c, ++n)
        visit(token, head, c, exact.at(n), got.at(token, head, c));
    }
  }
}

/// A dO that a kernel would read if it assumed other strides.
struct MisreadUpstream {
  std::string name;
  std::string text;
  std::span<const Upstream> upstream;
};

struct Evidence {
  Problem problem;
  Results results;
  std::vector<MisreadUpstream> misread;
};

/// The first call is the failing one. A cause must fit the others too.
Explanation explain(std::span<const Evidence> calls, int threads);

/// Fills in where the errors of one call lie, and its maps.
void describe_errors(const Evidence& call, const Gradients& gradients, Explanation& explanation);

}  // namespace attnfuzz::oracle::backward
