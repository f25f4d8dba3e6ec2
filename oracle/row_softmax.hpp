// One row's way from dot products to weights, in the fp64 oracle.
#pragma once

#include <vector>

#include "oracle/row_bound.hpp"
#include "oracle/row_rule.hpp"

namespace attnfuzz::oracle {

/// Arrays with an entry for each of a rule's keys. The first two change in place.
struct KeyArrays {
  double* values = nullptr;
  double* sizes = nullptr;
  const Magnitudes* k = nullptr;
  const Magnitudes* v = nullptr;
};

struct WeighedRow {
  RowBound bound;
  bool has_keys = false;
  Element lse;

  /// Takes the sums over the keys of weight times v, and of the weight's error times |v|.
  Element output(double value, double spread) const {
    return has_keys ? bound.output(value, spread) : Element{};
  }
};

/// Holds scratch memory, so keep one per thread.
class RowSoftmax {
 public:
  /// Dot products and sums of |q·k| become scores and their errors. A hidden key's score is minus infinity.
  void score(const Semantics& semantics, const RequestInputs& request, std::int64_t row, const RowRule& rule,
             const Magnitudes& q, const KeyArrays& keys);

  /// After score(): scores and their errors become weights and theirs.
  WeighedRow weigh(const Semantics& semantics, const RequestInputs& request, const RowRule& rule,
                   const KeyArrays& keys);

 private:
  std::vector<float> bias_;
  std::vector<double> terms_;
};

}  // namespace attnfuzz::oracle
