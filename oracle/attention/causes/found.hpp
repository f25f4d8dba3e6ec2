// A hypothesis that matches the output, and its description for the report.
#pragma once

#include "oracle/attention/causes/hypothesis.hpp"

namespace attnfuzz::oracle {

struct Found {
  Hypothesis hypothesis;
  /// For each change with a parameter, the range of values that match while the other change is held fixed.
  std::vector<std::pair<double, double>> ranges;
  std::int64_t squares = 0;           ///< As in Residual.
  bool fits_only_in_size = false;     ///< It is coarser arithmetic that no model reproduces.
  bool leaves_most_unjudged = false;  ///< Its steps widen the bound beyond most elements.
};

Cause cause_of(const Found& found);

}  // namespace attnfuzz::oracle
