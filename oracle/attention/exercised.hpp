#pragma once

#include "oracle/attention/inputs.hpp"
#include "problem/attention/option_features.hpp"
#include "problem/feature.hpp"

namespace attnfuzz::oracle {

/// Those of kMathFeatures that the problem exercises: leaving one out would move some element of the output
/// in the wanted rows by more than both bounds together. It may look at a sample of those rows, and so may
/// miss a feature, but never names one wrongly.
///
/// Only the caller knows whether a dense mask is a tree.
Features exercised(const Problem& problem, Features wanted = kMathFeatures - Features{Feature::tree});

}  // namespace attnfuzz::oracle
