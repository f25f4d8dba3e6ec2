#pragma once

#include "oracle/attention/inputs.hpp"
#include "problem/attention/option_features.hpp"
#include "problem/feature.hpp"

namespace attnfuzz::oracle {

/// Returns the features of kMathFeatures that matter in this problem: without one, some output element of the
/// wanted rows would move by more than both bounds together. It samples the rows, so it may miss a feature,
/// but never reports one wrongly. The caller must add `tree` to `wanted` if the dense mask is a tree.
/// `on_gpu` is for keys that lie in the GPU's memory, which the host would be slow to read.
Features exercised(const Problem& problem, Features wanted = kMathFeatures - Features{Feature::tree},
                   bool on_gpu = false);

}  // namespace attnfuzz::oracle
