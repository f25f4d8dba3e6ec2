// A reading that fits, and how to say it.
#pragma once

#include "oracle/attention/causes/hypothesis.hpp"

namespace attnfuzz::oracle {

struct Found {
  Hypothesis reading;
  /// For each change with a number: the values that fit, the other change being as it is.
  std::vector<std::pair<double, double>> ranges;
  std::int64_t squares = 0;  ///< As in Residual.
};

Cause cause_of(const Found& found);

}  // namespace attnfuzz::oracle
