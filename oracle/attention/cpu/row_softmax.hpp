// Turns one row's dot products into scores and then into weights, each with its error, in the CPU oracle.
#pragma once

#include <vector>

#include "oracle/attention/bound/score_bound.hpp"
#include "oracle/attention/cpu/weighed_row.hpp"

namespace attnfuzz::oracle {

/// Arrays with an entry for each key in RowRule::keys. RowSoftmax overwrites `values` and `sizes`.
struct KeyArrays {
  double* values = nullptr;
  double* sizes = nullptr;
  const Magnitudes* k = nullptr;
  const Magnitudes* v = nullptr;
};

/// Holds scratch memory, so keep one per thread.
class RowSoftmax {
 public:
  /// Replaces dot products with scores, and sums of |q·k| with score errors. A hidden key's score is -inf.
  void score(const Semantics& semantics, const RequestInputs& request, std::int64_t row, const RowRule& rule,
             const Magnitudes& q, const KeyArrays& keys);

  /// Does the same, but takes the errors from `bound`.
  void score(const ScoreBound& bound, const Semantics& semantics, const RequestInputs& request,
             std::int64_t row, const RowRule& rule, const KeyArrays& keys);

  /// Call this after score(). It replaces the scores with weights, and their errors with the weights' errors.
  WeighedRow weigh(const Semantics& semantics, const RequestInputs& request, const RowRule& rule,
                   const KeyArrays& keys);

 private:
  std::vector<float> bias_;
  std::vector<double> terms_;
};

}  // namespace attnfuzz::oracle
