// One row's way from dot products to weights, in the fp64 oracle.
#pragma once

#include <vector>

#include "oracle/attention/bound/score_bound.hpp"
#include "oracle/attention/cpu/weighed_row.hpp"

namespace attnfuzz::oracle {

/// Arrays with an entry for each of a rule's keys. The first two change in place.
struct KeyArrays {
  double* values = nullptr;
  double* sizes = nullptr;
  const Magnitudes* k = nullptr;
  const Magnitudes* v = nullptr;
};

/// Holds scratch memory, so keep one per thread.
class RowSoftmax {
 public:
  /// Dot products and sums of |q·k| become scores and their errors. A hidden key's score is minus infinity.
  void score(const Semantics& semantics, const RequestInputs& request, std::int64_t row, const RowRule& rule,
             const Magnitudes& q, const KeyArrays& keys);

  /// The same, with the errors that `bound` gives.
  void score(const ScoreBound& bound, const Semantics& semantics, const RequestInputs& request,
             std::int64_t row, const RowRule& rule, const KeyArrays& keys);

  /// After score(): scores and their errors become weights and theirs.
  WeighedRow weigh(const Semantics& semantics, const RequestInputs& request, const RowRule& rule,
                   const KeyArrays& keys);

 private:
  std::vector<float> bias_;
  std::vector<double> terms_;
};

}  // namespace attnfuzz::oracle
